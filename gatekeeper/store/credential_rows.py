"""The rows that the jobs of one owner share: proxies, storage tokens, groups and the port."""

import hashlib
import json
import sqlite3
from functools import lru_cache

from cryptography.hazmat.primitives import hashes

from gatekeeper.config.mapping import Caller
from gram.contacts import JobContact
from gsi.credential import Credential
from jobmanager.model.job import Job
from jobmanager.model.record import Files


@lru_cache(maxsize=64)
def _id_of(proxy: Credential) -> str:
    return proxy.certificate.fingerprint(hashes.SHA256()).hex()


def insert_proxy(database: sqlite3.Connection, job: Job, proxy: Credential) -> str:
    """Store a proxy of the job's owner unless it is stored already, and return its id."""
    proxy_id = _id_of(proxy)
    if not database.execute("SELECT 1 FROM credentials WHERE id = ?", [proxy_id]).fetchone():
        row = [proxy_id, job.spec.identity, proxy.expires.timestamp(), proxy.to_pem().decode()]
        database.execute("INSERT INTO credentials VALUES (?, ?, ?, ?)", row)
    return proxy_id


def insert_contact_port(database: sqlite3.Connection, job: Job) -> None:
    database.execute(
        "INSERT INTO contact_ports VALUES (:identity, :port) "
        "ON CONFLICT (identity) DO UPDATE SET port = :port WHERE port != :port",
        {"identity": job.spec.identity, "port": JobContact.parse(job.spec.contact).port},
    )


def insert_storage_token(database: sqlite3.Connection, token: str) -> str:
    """Store a token unless it is stored already, and return its id."""
    token_id = hashlib.sha256(token.encode()).hexdigest()
    database.execute("INSERT OR IGNORE INTO storage_tokens VALUES (?, ?)", [token_id, token])
    return token_id


def insert_caller(database: sqlite3.Connection, caller: Caller, account: str) -> None:
    """Store a caller's groups and scopes, which map its jobs after its login has expired."""
    database.execute(
        "INSERT INTO callers VALUES (:identity, :account, :caller) "
        "ON CONFLICT (identity, account) DO UPDATE SET caller = :caller WHERE caller != :caller",
        {"identity": caller.identity, "account": account, "caller": json.dumps(vars(caller))},
    )


def delete_unused(database: sqlite3.Connection) -> None:
    """Delete the rows that no job needs any more."""
    for rows in (
        "credentials WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE proxy_id = credentials.id)",
        "contact_ports WHERE identity NOT IN (SELECT identity FROM credentials)",
        "callers WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE identity = callers.identity)",
        "storage_tokens WHERE id NOT IN (SELECT storage_token_id FROM jobs "
        f"WHERE storage_token_id NOT NULL AND files != '{Files.GONE}')",
    ):
        database.execute(f"DELETE FROM {rows}")
