"""Read-only SQL over the views."""

import re
from collections.abc import Sequence

import duckdb
import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store.directory import Store
from cxrflow.store.views import Views

_SEALED: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_PER_IMAGE_TABLE = re.compile(r"\w+_[0-9a-f]{24}")


def query(store: Store, sql: str, parameters: Sequence[object] = ()) -> pa.Table:
    """Run one SELECT on a connection that can reach the store's tables and no file."""
    store.require()
    with duckdb.connect(config=_SEALED) as connection:
        views = Views(store, connection)
        try:
            statements = connection.extract_statements(sql)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise CxrflowError(
                    "A query is one SELECT statement, since it only reads the store. "
                    "To save its rows, use --out FILE."
                )
            words = set(re.findall(r"\w+", sql.lower()))
            named = {w for w in words if w in views.names or _PER_IMAGE_TABLE.fullmatch(w)}
            for name in named or views.names:
                views.define(name)
            connection.execute("set enable_progress_bar = false; set lock_configuration = true")
            return connection.sql(sql, params=list(parameters)).to_arrow_table()
        except duckdb.Error as error:
            cause = str(error).split("\n\nLINE")[0].split("\nDid you mean")[0].replace("\n", " ")
            raise CxrflowError(
                f"The query failed. {cause}\nThe views are {', '.join(views.names)}; "
                '`cxrflow query "describe VIEW"` lists the columns of one.'
            ) from error
