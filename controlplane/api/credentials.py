"""A deployment's credentials: a certificate, its authority, and a secret that signs tokens."""

import base64
import datetime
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
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_FILES = ("ca.pem", "cert.pem", "key.pem", "secret")
_LIFETIME = datetime.timedelta(days=3650)
_SECRET_BYTES = 32


class CredentialsError(Exception):
    """Credentials cannot be made or read. The message is one line."""


@dataclass(frozen=True)
class Caller:
    job: str | None
    """The only job that the caller may act on. None for the operator."""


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
        if subject == "operator":
            return Caller(None)
        return Caller(base64.urlsafe_b64decode(subject.removeprefix("job.") + "==").decode())


def create(directory: Path | str, names: Iterable[str]) -> None:
    """Make credentials whose certificate is valid for `names` (host names and IP addresses).

    The authority's key is thrown away, so nothing else can ever be signed with it.
    """
    directory = Path(directory)
    if existing := [name for name in _FILES if (directory / name).exists()]:
        raise CredentialsError(f"{directory / existing[0]} exists; name an empty directory")
    subjects = [_subject(name) for name in dict.fromkeys(names)]
    if not subjects:
        raise CredentialsError("name at least one host or address for the certificate")
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    authority = f"switchsum authority {secrets.token_hex(4)}"
    ca = (
        _certificate(authority, authority, ca_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(ca_key, hashes.SHA256())
    )
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    cert = (
        _certificate("switchsum", authority, key)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(subjects), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write(directory / "ca.pem", ca.public_bytes(pem), 0o644)
        _write(directory / "cert.pem", cert.public_bytes(pem), 0o644)
        _write(directory / "key.pem", private, 0o600)
        _write(directory / "secret", f"{secrets.token_hex(_SECRET_BYTES)}\n".encode(), 0o600)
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


def _certificate(
    subject: str, issuer: str, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, issuer)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + _LIFETIME,
    )
