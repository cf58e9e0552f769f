"""Converts the TLS options of a MySQL URL to one SSLContext.

If passed directly, PyMySQL's `ssl_verify_*` options would discard the `ssl_ca` and turn host name checks off.
"""

import ssl
from typing import Any

from scd_stream.errors import UsageError

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def configure_tls(options: dict[str, Any], setting_name: str) -> dict[str, Any]:
    """`options` comes from SQLAlchemy, which nests some under `ssl`. `setting_name` identifies the URL in errors."""
    options = dict(options)
    tls = options.pop("ssl", {})
    if not isinstance(tls, dict):
        raise UsageError(
            f"{setting_name}: the option `ssl` is not supported. Use ssl_ca=FILE or ssl_verify_identity=true."
        )

    def pop_boolean(name: str) -> bool | None:
        text = options.pop(name, None)
        if text is not None and str(text).lower() not in _BOOLEANS:
            raise UsageError(f"{setting_name}: {name} is {text!r}. Set it to true or false.")
        return None if text is None else _BOOLEANS[str(text).lower()]

    is_disabled, verify_cert = pop_boolean("ssl_disabled"), pop_boolean("ssl_verify_cert")
    host_checks = {pop_boolean("ssl_verify_identity"), tls.get("check_hostname")} - {None}
    key_password = options.pop("ssl_key_password", None)
    is_requested = bool(tls or verify_cert or True in host_checks)
    if len(host_checks) > 1 or (is_disabled and is_requested) or (verify_cert is False and True in host_checks):
        raise UsageError(f"{setting_name}: the URL's ssl_* options contradict each other. Remove one of them.")
    if not is_requested:
        return options | {"ssl_disabled": bool(is_disabled)}
    if verify_cert is None:
        verify_cert = "ca" in tls or "capath" in tls or True in host_checks
    try:
        context = ssl.create_default_context(cafile=tls.get("ca"), capath=tls.get("capath"))
        if "cert" in tls:
            context.load_cert_chain(tls["cert"], tls.get("key"), key_password or "")
        if "cipher" in tls:
            context.set_ciphers(tls["cipher"])
    except OSError as error:
        option_list = ", ".join(f"ssl_{name}={value}" for name, value in tls.items())
        raise UsageError(
            f"{setting_name}: cannot load {option_list}: {error.strerror or error}. Check these options."
        ) from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The certificates that MySQL generates fail the strict checks.
    context.check_hostname = verify_cert and False not in host_checks
    context.verify_mode = ssl.CERT_REQUIRED if verify_cert else ssl.CERT_NONE
    return options | {"ssl": context}
