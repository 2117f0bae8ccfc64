"""One SELECT over tables in memory, with no store and no way to a file."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store.sql.query import SEALED

# Spreadsheets in many countries save a decimal comma.
_NUMBER = "create macro number(cell) as replace(cell, ',', '.')::double"


def select_text(sql: str, tables: Mapping[str, pa.Table]) -> pa.Table:
    """The statement's rows, sorted, as text. Lists and structs become JSON."""
    import duckdb

    try:
        # DuckDB lets a statement at its folders for spilling and for secrets even when sealed,
        # and they cannot be given up afterwards.
        folders: dict[str, Any] = {"temp_directory": "", "allow_persistent_secrets": False}
        with duckdb.connect(config=folders) as connection:
            for setting, value in SEALED.items():
                connection.execute(f"set {setting} = {value}")
            statements = connection.extract_statements(sql)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise CxrflowError("It must be one SELECT statement.")
            connection.execute(_NUMBER)
            for name, rows in tables.items():
                connection.register(name, rows)
            found = connection.sql(sql)
            texts = [
                f"to_json(#{at})::varchar" if kind.id in ("list", "struct") else f"#{at}::varchar"
                for at, kind in enumerate(found.types, 1)
            ]
            rows = found.project(", ".join(texts)).order("all").to_arrow_table()
            return rows.rename_columns(found.columns)
    except duckdb.PermissionException as error:
        raise CxrflowError(f"It can read no file, only {', '.join(tables)}.") from error
    except duckdb.Error as error:
        cause = str(error).split("\n\nLINE")[0].split("\nDid you mean")[0]
        raise CxrflowError(" ".join(cause.split()).rstrip(".") + ".") from error
