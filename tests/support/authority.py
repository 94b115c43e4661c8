"""A certificate authority of a test's own."""

import ssl

import trustme


class Authority:
    def __init__(self, folder):
        self.ca, self.folder = trustme.CA(), folder
        folder.mkdir()
        self.ca.cert_pem.write_to_path(folder / "ca.pem")

    def issue(self, name, **validity):
        path = self.folder / f"{name}.pem"
        self.ca.issue_cert(
            name, common_name=name, **validity
        ).private_key_and_cert_chain_pem.write_to_path(path)
        return path

    def api_config(self):
        pem = self.issue("127.0.0.1")
        return {"tls_cert": pem, "tls_key": pem, "tls_client_ca": self.folder / "ca.pem"}

    def context(self, certificate=None):
        context = ssl.create_default_context(cafile=self.folder / "ca.pem")
        if certificate:
            context.load_cert_chain(certificate)
        return context
