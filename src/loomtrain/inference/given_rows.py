"""The rows that a script gives to `predict`: a list, a DataFrame, a data set and their kin.

No library is imported here. An object of one can come only from a script that has imported it.
"""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loomtrain.config.schema import Data
from loomtrain.data import Location, Row
from loomtrain.errors import UserError, short_list

# One row has a list in such a column, so a mapping of them could be that one row.
_COLUMNS_OF_LISTS = ("tokens", "words", "input_ids", "messages", "conversations", "conversation")


def plain_items(data: Any) -> list[Any]:
    """Return an item for each row, made of the values that JSON has. A data set's are `Row`s."""
    if _is_a(data, "datasets", "DatasetDict") or _is_a(data, "datasets", "IterableDatasetDict"):
        raise UserError(f"data has the splits {short_list(data)}. Give one of them.")
    if _is_a(data, "datasets", "Dataset") and data.format["type"] != "custom":
        from loomtrain.data.sources.arrow import read_dataset  # which keeps the names of classes

        return list(read_dataset("The data set", data))
    return [_plain(item) for item in _items_of(data)]


def rows_of(items: Sequence[Any], data: Data) -> list[Row]:
    """Make rows of texts, pairs of texts, or mappings of columns."""
    columns = [data.text_column]
    wanted = "one text, unless you set data.text_pair_column"
    if data.text_pair_column:
        columns.append(data.text_pair_column)
        wanted = "a pair of texts"

    rows = []
    for number, item in enumerate(items, 1):
        if isinstance(item, Row):
            rows.append(item)
            continue
        if isinstance(item, dict):
            values = item
        elif item is None:
            values = dict.fromkeys(columns)
        else:
            texts = item if isinstance(item, tuple | list) else [item]
            if len(texts) != len(columns):
                raise UserError(f"Input {number} does not suit this model, which takes {wanted}.")
            values = dict(zip(columns, texts, strict=True))
        rows.append(Row(Location.of_input(number), values, columns_known=True))
    return rows


def _items_of(data: Any) -> Iterable[Any]:
    if _is_a(data, "pandas", "DataFrame"):
        if not data.columns.is_unique:
            twice = short_list(data.columns[data.columns.duplicated()].unique())
            raise UserError(f"The DataFrame has several columns named {twice}. Rename them.")
        return data.to_dict("records")
    if _is_a(data, "polars", "DataFrame"):
        return data.to_dicts()
    if _is_a(data, "pyarrow", "Table") or _is_a(data, "pyarrow", "RecordBatch"):
        return data.to_pylist()
    if _is_a(data, "pandas", "Series") and data.name is not None and _has_named_cells(data):
        raise UserError("data is one row of a DataFrame. Give a DataFrame: frame.iloc[[0]].")
    if _is_a(data, "numpy", "ndarray") and data.dtype.names:
        return [dict(zip(data.dtype.names, record, strict=True)) for record in data.tolist()]
    if isinstance(data, Mapping):
        return _rows_of_columns(data)
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise UserError(
            f"data is a {type(data).__name__}. Give a file's name, a list of texts or of dicts, a "
            "DataFrame or a Dataset."
        )
    return data


def _has_named_cells(series: Any) -> bool:
    """Tell whether a Series is a row and no column: it then has a number as its name."""
    return not isinstance(series.name, str) and all(isinstance(key, str) for key in series.index)


def _rows_of_columns(mapping: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    """Read a mapping from each column's name to its cells, as slicing a data set gives one."""
    one_row = UserError(
        "data is one mapping. Give a list of them, one for each row, or a list of cells for each "
        "column."
    )
    if not all(_is_column(cells) for cells in mapping.values()):
        raise one_row
    columns = {name: [_plain(cell) for cell in cells] for name, cells in mapping.items()}
    for name in _COLUMNS_OF_LISTS:
        if not all(isinstance(cell, list | None) for cell in columns.get(name, ())):
            raise one_row

    if len({len(cells) for cells in columns.values()}) > 1:
        lengths = short_list(f"{name} has {len(cells):,}" for name, cells in columns.items())
        raise UserError(f"The columns of data differ in length: {lengths}. Make them alike.")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _is_column(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _plain(value: Any) -> Any:
    """Turn arrays into lists, their scalars into Python's, and each missing value into None."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if _is_a(value, "numpy", "datetime64"):  # its `tolist` may give a count of nanoseconds
        return str(value)
    if _is_a(value, "numpy", "generic"):
        value = value.item()
    elif _is_a(value, "numpy", "ndarray") or _is_a(value, "torch", "Tensor"):
        return _plain(value.tolist())
    elif _is_a(value, "pyarrow", "Scalar"):
        return _plain(value.as_py())

    pandas = sys.modules.get("pandas")
    is_pandas_null = pandas is not None and (value is pandas.NA or value is pandas.NaT)
    if is_pandas_null or (isinstance(value, float) and math.isnan(value)):
        return None
    return value


def _is_a(value: object, library: str, class_name: str) -> bool:
    """Test for a library's class. A script's own module may have that library's name."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))
