"""HTTP: translation between requests and the subjects, with no rules of its own."""
