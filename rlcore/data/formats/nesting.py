"""The limit on how deeply a value may be nested. Saving and sending a much deeper one would overflow the stack."""

from typing import Any

import pyarrow as pa

from rlcore.data.errors import DataError

MAX_DEPTH = 100


def too_deep(where: str) -> DataError:
    return DataError(
        f"{where} has lists or records nested over {MAX_DEPTH} deep, which is the limit. "
        "Flatten the value, or store it as text."
    )


def value_is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def type_is_too_deep(column_type: pa.DataType) -> bool:
    level = [column_type]
    for _ in range(MAX_DEPTH + 1):
        level = [parent.field(number).type for parent in level for number in range(parent.num_fields)]
    return bool(level)
