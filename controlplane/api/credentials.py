"""A deployment's credentials: a certificate, its authority, and a secret that signs tokens."""

import base64
import contextlib
import datetime
import enum
import hmac
import ipaddress
import os
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from controlplane.api import durable
from controlplane.api.invitation import HOSTS, SERVERS, Invitation

_MODES = {"ca.pem": 0o644, "cert.pem": 0o644, "key.pem": 0o600, "secret": 0o600}
_LIFETIME = datetime.timedelta(days=3650)
_SECRET_BYTES = 32
# What is left of a secret from `generate` that was cut short, perhaps with zeros for the rest.
_CUT_SECRET = re.compile(rb"[0-9a-f]{0,63}|[0-9a-f]{0,64}\0+")
_PEM = serialization.Encoding.PEM


class CredentialsError(Exception):
    """Credentials cannot be made or read. The message is one line."""


class DamagedCredentials(CredentialsError):
    """A file is missing, cut short, or not what its name says."""

    def __init__(self, path: Path, problem: str) -> None:
        self.problem = problem
        super().__init__(
            f"{problem}; restore it, or run `switchsum credentials create {path.parent} HOST...` "
            "on an empty folder, and hand out the new files and tokens"
        )


class Role(enum.Enum):
    OPERATOR = "operator"
    JOB = "job"
    HOSTS = HOSTS  # a job's rights, under any job's name
    SERVERS = SERVERS  # may add aggregation servers, and nothing else


@dataclass(frozen=True)
class Caller:
    role: Role
    job: str | None = None
    """The only job that the caller may act on, if there is one."""


@dataclass(frozen=True)
class Credentials:
    ca: bytes
    cert: bytes
    key: bytes = field(repr=False)
    secret: bytes = field(repr=False)

    def identify(self, token: str) -> Caller | None:
        """Whose token this is, or None if this secret did not sign it."""
        subject = token.rpartition(".")[0]
        if not hmac.compare_digest(token.encode(), _sign(self.secret, subject).encode()):
            return None
        role, _, job = subject.partition(".")
        if Role(role) is Role.JOB:
            return Caller(Role.JOB, base64.urlsafe_b64decode(job + "==").decode())
        return Caller(Role(role))

    def invitation(self, address: str, role: Role) -> Invitation:
        """For `Role.HOSTS` or `Role.SERVERS`."""
        return Invitation(address, self.authority, _sign(self.secret, role.value))

    @property
    def authority(self) -> bytes:
        """The authority's public key, from which `trust_anchor` makes a stand-in for `ca`."""
        return _point(x509.load_pem_x509_certificate(self.ca).public_key())


def trust_anchor(authority: bytes) -> bytes:
    """PEM that makes TLS trust what the authority with this public key signed. Raises ValueError.

    A trust anchor is only a name and a key (RFC 5280, 6.1.1), so any signature will do for it.
    """
    key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), authority)
    return _authority(key, ec.generate_private_key(ec.SECP256R1())).public_bytes(_PEM)


def generate(names: Iterable[str]) -> Credentials:
    """Make credentials whose certificate is valid for `names` (host names and IP addresses).

    The authority's key is thrown away, so nothing else can ever be signed with it.
    """
    subjects = [_subject(name) for name in dict.fromkeys(names)]
    if not subjects:
        raise CredentialsError("name at least one host or address for the certificate")
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    ca = _authority(ca_key.public_key(), ca_key)
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    cert = (
        _certificate("switchsum", _name_of(ca_key.public_key()), key.public_key())
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(subjects), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    secret = secrets.token_hex(_SECRET_BYTES).encode()
    return Credentials(ca.public_bytes(_PEM), cert.public_bytes(_PEM), private, secret)


def create(directory: Path | str, names: Iterable[str]) -> None:
    """Write what `generate` makes into a folder. A new folder appears with all of its files."""
    directory, made = Path(directory), generate(names)
    files = dict(zip(_MODES, (made.ca, made.cert, made.key, made.secret + b"\n"), strict=True))
    try:
        if existing := [name for name in files if (directory / name).exists()]:
            raise CredentialsError(f"{directory / existing[0]} exists; name an empty directory")
        if directory.is_dir():  # it may be a mount point, or have an owner of its own
            with contextlib.ExitStack() as on_failure:
                for name, data in files.items():
                    with durable.creating(directory / name) as draft:
                        _write(draft, data)
                    on_failure.callback((directory / name).unlink)
                on_failure.pop_all()
        else:
            directory.parent.mkdir(parents=True, exist_ok=True)
            with durable.creating(directory) as draft:
                draft.mkdir(mode=0o700)
                for name, data in files.items():
                    _write(draft / name, data)
    except OSError as error:
        cause = durable.advice(error, "name another folder")
        raise CredentialsError(f"cannot write {directory}: {cause}") from None


def load(directory: Path | str) -> Credentials:
    """Read and check what `create` made."""
    return Credentials(*load_tls(directory), _secret(directory))


def load_tls(directory: Path | str) -> tuple[bytes, bytes, bytes]:
    """Read and check what a switch needs: the authority, the certificate and its key."""
    ca, cert = (load_certificates(Path(directory, name)) for name in ("ca.pem", "cert.pem"))
    key = _read(path := Path(directory, "key.pem"))
    try:
        public = serialization.load_pem_private_key(key, None).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise _damaged(path, key, "is cut short, or no unencrypted PEM key") from None
    if public != x509.load_pem_x509_certificate(cert).public_key():
        raise _damaged(path, key, "is not the key of cert.pem")
    return ca, cert, key


def load_certificates(path: Path) -> bytes:
    """Read and check a file of one or more certificates."""
    pem = _read(path)
    try:
        whole = len(x509.load_pem_x509_certificates(pem)) == pem.count(b"BEGIN CERTIFICATE-")
    except ValueError:
        whole = False
    if not whole:
        raise _damaged(path, pem, "is cut short, or no PEM certificate")
    return pem


def operator_token(directory: Path | str) -> str:
    """The token that acts on every job."""
    return _sign(_secret(directory), "operator")


def job_token(directory: Path | str, job: str) -> str:
    """The token that acts on `job` only."""
    name = base64.urlsafe_b64encode(job.encode()).decode().rstrip("=")
    return _sign(_secret(directory), f"job.{name}")


def _sign(secret: bytes, subject: str) -> str:
    return f"{subject}.{hmac.digest(secret, subject.encode(), 'sha256').hex()}"


def _secret(directory: Path | str) -> bytes:
    path = Path(directory, "secret")
    secret = _read(path).strip()
    if len(secret) < _SECRET_BYTES or _CUT_SECRET.fullmatch(secret):
        raise _damaged(path, secret, "is cut short")
    return secret


def _damaged(path: Path, content: bytes, problem: str) -> DamagedCredentials:
    return DamagedCredentials(path, f"{path} {problem if content else 'is empty'}")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise DamagedCredentials(path, f"cannot read {path}: {error.strerror}") from None
    except OSError as error:
        cure = "check the path, and that this user may read it"
        raise CredentialsError(f"cannot read {path}: {error.strerror}; {cure}") from None


def _write(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _MODES[path.name]), "wb") as file:
        file.write(data)


def _subject(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        if not name or not name.isascii() or ":" in name:
            raise CredentialsError(f"{name!r} is no host name or IP address") from None
        return x509.DNSName(name)


def _point(key: CertificatePublicKeyTypes) -> bytes:
    compressed = serialization.PublicFormat.CompressedPoint
    return key.public_bytes(serialization.Encoding.X962, compressed)


def _name_of(authority: ec.EllipticCurvePublicKey) -> str:
    return f"switchsum authority {_point(authority)[-4:].hex()}"


def _authority(
    key: ec.EllipticCurvePublicKey, signer: ec.EllipticCurvePrivateKey
) -> x509.Certificate:
    return (
        _certificate(_name_of(key), _name_of(key), key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(signer, hashes.SHA256())
    )


def _certificate(
    subject: str, issuer: str, key: ec.EllipticCurvePublicKey
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, issuer)]),
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + _LIFETIME,
    )
