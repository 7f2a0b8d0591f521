"""Whether a port of the fleet can be reached from here, and is the fleet's."""

import asyncio
import ssl
import time

from astraray import tls
from astraray.links import split_address
from astraray_ops.doctor.findings import Finding, judge_certificate

_TIMEOUT = 5
_OUT_OF_DATE = (9, 10)  # OpenSSL's codes for "not yet valid" and "expired"


async def knock(subject: str, address: str, name: str, ca: str, start_it: str) -> Finding:
    """Shake hands, and nothing more. `name` is what its certificate must say."""
    subject, context = f"{subject} at {address}", tls.client_context(ca)
    context.set_alpn_protocols(["h2"])
    host, port = split_address(address)
    connected = False
    try:
        async with asyncio.timeout(_TIMEOUT):
            _, writer = await asyncio.open_connection(host, port)
            connected = True
            try:
                await writer.start_tls(context, server_hostname=name)
                shown = writer.get_extra_info("peercert")
            finally:
                writer.transport.abort()
    except ssl.SSLCertVerificationError as error:
        remedy = "Another fleet has this address: use that fleet's credentials, or give one of them another --port"
        if error.verify_code in _OUT_OF_DATE:
            remedy = "Check the clocks of both machines, then restart it"
        return Finding("failure", "certificate", subject, f"it is not trusted: {error.verify_message}", remedy)
    except ConnectionRefusedError:
        return Finding("failure", "port", subject, "nothing listens there", start_it)
    except OSError as error:
        if not connected:
            found = f"it cannot be reached ({str(error) or f'no answer in {_TIMEOUT} s'})"
            remedy = f"Check that its machine is up, and that firewalls let this one reach TCP port {port}"
        elif isinstance(error, TimeoutError):
            found, remedy = "what listens there stays silent", "It is frozen or overloaded; restart it"
        else:
            found, remedy = "another program has this port", "Stop that (`ss -ltnp` names it), or choose another --port"
        return Finding("failure", "port", subject, found, remedy)
    start, end = (ssl.cert_time_to_seconds(shown[field]) for field in ("notBefore", "notAfter"))
    expiry = judge_certificate(subject, start, end, time.time(), "Run `astraray doctor` on that machine")
    return Finding("ok", "port", subject, "it answers") if expiry.level == "ok" else expiry
