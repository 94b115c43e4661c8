// Follows the agent, and reads as much as the caller may: all, the inventory, or nothing.

const TOKEN = "gpunode.token";
const WAIT_SECONDS = 2; // telemetry does not move the revision, so this is how fresh it is
const DEADLINE_SECONDS = 8;
const PAUSE_SECONDS = 0.5; // however busy the node is

class Refused extends Error {}

export class Feed {
  /** As /v1/state, with `topology`. Without credentials it has no pools and no records. */
  state = null;
  receivedAt = null;
  /** Why the last attempt brought nothing. */
  failure = null;
  needsToken = false;
  tokenWasRefused = false;
  #attempt = new AbortController();

  get token() {
    return sessionStorage.getItem(TOKEN);
  }

  set token(value) {
    if (value) sessionStorage.setItem(TOKEN, value);
    else sessionStorage.removeItem(TOKEN);
    this.state = null;
    this.needsToken = this.tokenWasRefused = false;
    this.#attempt.abort();
  }

  async follow(onNews) {
    for (;;) {
      const attempt = (this.#attempt = new AbortController());
      try {
        this.state = await this.#read();
        this.receivedAt = Date.now();
        this.failure = null;
      } catch (error) {
        if (attempt.signal.aborted) continue;
        this.failure = explain(error);
      }
      onNews();
      await pause(this.needsToken ? WAIT_SECONDS : PAUSE_SECONDS, attempt.signal);
    }
  }

  /** A client certificate needs no token, so the whole state is tried first even without one. */
  async #read() {
    try {
      return await (this.needsToken ? this.#readInventory() : this.#readAll());
    } catch (error) {
      if (!(error instanceof Refused)) throw error;
      if (this.needsToken) return null;
      this.tokenWasRefused = this.token !== null;
      this.needsToken = true;
      sessionStorage.removeItem(TOKEN);
      return this.#read();
    }
  }

  async #readAll() {
    // After an outage, the agent may have another store, and lower revisions.
    const last = this.failure ? null : this.state;
    const state = await this.#get(`v1/state?after=${last?.revision ?? 0}&wait=${WAIT_SECONDS}`);
    const isSame = state.revision === last?.revision;
    return { ...state, topology: isSame ? last.topology : await this.#get("v1/topology") };
  }

  async #readInventory() {
    const node = await this.#get("v1/node");
    const gpus = (await this.#get("v1/gpus")).items;
    return { node, gpus, topology: await this.#get("v1/topology") };
  }

  async #get(path) {
    const response = await fetch(path, {
      headers: this.token ? { Authorization: `Bearer ${this.token}` } : {},
      cache: "no-store",
      signal: AbortSignal.any([this.#attempt.signal, AbortSignal.timeout(DEADLINE_SECONDS * 1000)]),
    });
    const body = await response.json();
    if (response.ok) return body;
    throw body.code === "unauthenticated" ? new Refused() : new Error(body.detail);
  }
}

function explain(error) {
  if (error.name === "Error") return `The agent refused: ${error.message}.`;
  if (error.name === "SyntaxError") return "Something answered, but not as gpunode does.";
  return "The agent is unreachable.";
}

function pause(seconds, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, seconds * 1000);
    signal.addEventListener("abort", resolve);
  });
}
