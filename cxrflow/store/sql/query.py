"""Read-only SQL over the views."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store.catalogue import outdated_steps
from cxrflow.store.directory import Store
from cxrflow.store.sql.lookups import look_up
from cxrflow.store.step_tables import STEP_TABLE

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SEALED: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "lock_configuration": True,
}
_idle: list["DuckDBPyConnection"] = []


def query(store: Store, sql: str, parameters: Sequence[object] = ()) -> pa.Table:
    store.require()
    rows = look_up(store, sql, parameters)
    return in_duckdb(store, sql, parameters) if rows is None else rows


def in_duckdb(
    store: Store,
    sql: str,
    parameters: Sequence[object] = (),
    given: Mapping[str, pa.Table] | None = None,
) -> pa.Table:
    """Run one SELECT on a connection that reaches the store's tables, those given, and no file."""
    import duckdb

    from cxrflow.store.sql.views import Views, identifier

    with _connection() as connection:
        views = Views(store, connection)
        for name, rows in (given or {}).items():
            connection.register(name, rows)
        try:
            statements = connection.extract_statements(sql)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise CxrflowError(
                    "A query is one SELECT statement, since it only reads the store. "
                    "To save its rows, use --out FILE."
                )
            words = set(re.findall(r"\w+", sql.lower()))
            named = {w for w in words if w in views.names or STEP_TABLE.fullmatch(w)}
            for name in named:
                views.define(name)
            if named:  # Most queries name no step or feature set, and need not list them.
                with suppress(duckdb.CatalogException):
                    return connection.sql(sql, params=list(parameters)).to_arrow_table()
            if not (theirs := [name for name in views.users if mentions(sql, name)]):
                theirs = [name for name in views.users if name.isidentifier()]
                for name in set(views.names) - named:
                    views.define(name)
            for name in theirs:
                views.define_users(name)
            return connection.sql(sql, params=list(parameters)).to_arrow_table()
        except duckdb.Error as error:
            cause = str(error).split("\n\nLINE")[0].split("\nDid you mean")[0].replace("\n", " ")
            names = list(views.names)
            if isinstance(error, duckdb.CatalogException):
                names += [n if n.isidentifier() else identifier(n) for n in views.users]
                outdated = outdated_steps(store)
                cause = next((outdated[n] for n in outdated if mentions(cause, n)), cause)
            raise CxrflowError(
                f"The query failed. {cause}\nThe views are {', '.join(names)}; "
                '`cxrflow query "describe VIEW"` lists the columns of one.'
            ) from error


def mentions(sql: str, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.IGNORECASE) is not None


@contextmanager
def _connection() -> Iterator["DuckDBPyConnection"]:
    """An empty database, kept from an earlier query since starting one is slow.

    Views are temporary, and end with the connection. Stored tables go in the catalog `raw`.
    """
    import duckdb

    try:
        database = _idle.pop()
    except IndexError:
        database = duckdb.connect(config=SEALED)
    with database.cursor() as connection:
        connection.execute("attach ':memory:' as raw")
        yield connection
        connection.execute("detach raw")
    _idle.append(database)
