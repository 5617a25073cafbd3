"""Makes a self-signed certificate for loopback."""

import subprocess


def write_certificate(folder, *key_options):
    """Return the router's settings that name the new files."""
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-subj",
        "/CN=rig",
        "-days",
        "1",
    ]
    names = ("-addext", "subjectAltName=IP:127.0.0.1")
    files = ("-out", cert, "-keyout", key, *(key_options or ["-noenc"]))
    subprocess.run([*command, *names, *files], check=True, capture_output=True)
    return {"tls_cert": cert, "tls_key": key}
