"""A deployment's credentials: a certificate, its authority, and a secret that signs tokens."""

import base64
import datetime
import enum
import hmac
import ipaddress
import os
import secrets
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from controlplane.api.invitation import HOSTS, SERVERS, Invitation

_FILES = ("ca.pem", "cert.pem", "key.pem", "secret")
_LIFETIME = datetime.timedelta(days=3650)
_SECRET_BYTES = 32
_PEM = serialization.Encoding.PEM


class CredentialsError(Exception):
    """Credentials cannot be made or read. The message is one line."""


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
    """Write what `generate` makes into a folder."""
    directory = Path(directory)
    if existing := [name for name in _FILES if (directory / name).exists()]:
        raise CredentialsError(f"{directory / existing[0]} exists; name an empty directory")
    made = generate(names)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write(directory / "ca.pem", made.ca, 0o644)
        _write(directory / "cert.pem", made.cert, 0o644)
        _write(directory / "key.pem", made.key, 0o600)
        _write(directory / "secret", made.secret + b"\n", 0o600)
    except OSError as error:
        raise CredentialsError(f"cannot write {error.filename}: {error.strerror}") from None


def load(directory: Path | str) -> Credentials:
    """Read and check what `create` made."""
    ca, cert, key = (Path(directory, name) for name in _FILES[:3])
    credentials = Credentials(_read(ca), _read(cert), _read(key), _secret(directory))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_verify_locations(ca)
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise CredentialsError(
            f"{directory} must hold PEM certificates in ca.pem and cert.pem, "
            "and the unencrypted key of cert.pem in key.pem"
        ) from None
    return credentials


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
    if len(secret) < _SECRET_BYTES:
        raise CredentialsError(f"{path} is too short; it needs {_SECRET_BYTES} random characters")
    return secret


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CredentialsError(
            f"cannot read {path}: {error.strerror}; make credentials with "
            f"`switchsum credentials create {path.parent} HOST...`"
        ) from None


def _write(path: Path, data: bytes, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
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
