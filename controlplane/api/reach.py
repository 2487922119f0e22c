"""Finds out why there is no connection to a controller.

gRPC gives one status code for all such causes. So this connects once more, with nothing but TCP
and TLS, whose errors have types and numbers. It sends no token.
"""

import enum
import socket
import ssl

from controlplane.api.address import split_address

_SECONDS = 1.5  # for each step
# OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID and _HAS_EXPIRED, and _HOSTNAME_ and _IP_ADDRESS_MISMATCH.
_BAD_DATES, _BAD_NAMES = (9, 10), (62, 64)


class Obstacle(enum.Enum):
    UNKNOWN_NAME = enum.auto()
    NO_ROUTE = enum.auto()
    SILENT = enum.auto()
    NOT_LISTENING = enum.auto()
    NO_TLS = enum.auto()  # the client has an authority, and the other end speaks no TLS
    NEEDS_TLS = enum.auto()  # the reverse
    OTHER_AUTHORITY = enum.auto()
    OTHER_NAME = enum.auto()  # in its certificate
    CLOCK = enum.auto()  # by this machine's, its certificate is not valid now
    BAD_AUTHORITY = enum.auto()  # the client's own cannot be read


def find_obstacle(address: str, authority: str | None, name: str | None) -> Obstacle | None:
    """None if nothing stands in the way now. The arguments are an `Endpoint`'s. It blocks."""
    host, port = split_address(address)
    host = host.strip("[]")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if authority is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        try:
            context.load_verify_locations(cadata=authority.encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            return Obstacle.BAD_AUTHORITY
    try:
        connection = socket.create_connection((host, port), _SECONDS)
    except (socket.gaierror, UnicodeError):
        return Obstacle.UNKNOWN_NAME
    except ConnectionRefusedError:
        return Obstacle.NOT_LISTENING
    except TimeoutError:
        return Obstacle.SILENT
    except OSError:
        return Obstacle.NO_ROUTE
    try:
        with connection, context.wrap_socket(connection, server_hostname=name or host):
            return Obstacle.NEEDS_TLS if authority is None else None
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in _BAD_DATES:
            return Obstacle.CLOCK
        return Obstacle.OTHER_NAME if error.verify_code in _BAD_NAMES else Obstacle.OTHER_AUTHORITY
    except TimeoutError:
        return Obstacle.SILENT
    except (ssl.SSLEOFError, ssl.SSLSyscallError):
        return None  # it is stopping, or a forwarded port has nothing behind it
    except ssl.SSLError:
        return None if authority is None else Obstacle.NO_TLS
    except OSError:
        return None
