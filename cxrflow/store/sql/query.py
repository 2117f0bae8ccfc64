"""Read-only SQL over the views."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from cxrflow.errors import CxrflowError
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

    from cxrflow.store.sql.views import Views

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
            for name in named or views.names:
                views.define(name)
            return connection.sql(sql, params=list(parameters)).to_arrow_table()
        except duckdb.Error as error:
            cause = str(error).split("\n\nLINE")[0].split("\nDid you mean")[0].replace("\n", " ")
            raise CxrflowError(
                f"The query failed. {cause}\nThe views are {', '.join(views.names)}; "
                '`cxrflow query "describe VIEW"` lists the columns of one.'
            ) from error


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
