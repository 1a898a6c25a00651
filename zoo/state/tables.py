"""pandas' values, taken apart and made again through its public interface. Only a script that uses it imports it."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def _pandas() -> Any:
    return sys.modules["pandas"]


def is_pandas(kind: type) -> bool:
    return "pandas" in sys.modules and any(base.__module__.partition(".")[0] == "pandas" for base in kind.__mro__)


def is_table(kind: type) -> bool:
    return is_pandas(kind) and issubclass(kind, (_pandas().DataFrame, _pandas().Series))


def _columns(table: Any) -> list[Any]:
    return [column for _, column in table.items()] if table.ndim == 2 else [table]


def arrays_of(table: Any) -> list[Any]:
    """All that a DataFrame or a Series holds, without its caches."""
    axes = [_labels(axis) for axis in table.axes]
    return [*axes, *(part for column in _columns(table) for part in (str(column.dtype), _labels(column)))]


def _labels(values: Any) -> Any:
    if isinstance(values, _pandas().RangeIndex):
        return range(values.start, values.stop, values.step)
    return values.array.asi8 if values.dtype.kind in "mM" and hasattr(values.array, "asi8") else np.asarray(values)


def become(table: Any, other: Any) -> None:
    """Give a table the contents of another, as pandas does for `inplace=True`."""
    table._update_inplace(other)


def take_apart(value: Any) -> tuple[str, list[str], list[Any]] | None:
    """The name of one of the `BUILDERS`, its arguments that only name a type, and its other arguments."""
    pandas, kind = _pandas(), type(value)
    if kind is pandas.DataFrame:
        return "DataFrame", [], [value.index, value.columns, *map(_values, _columns(value))]
    if kind is pandas.Series:
        return "Series", [], [_values(value), value.index, value.name]
    if kind is pandas.RangeIndex:
        return "RangeIndex", [], [value.start, value.stop, value.step, value.name]
    if kind is pandas.MultiIndex:
        return "MultiIndex", [], [tuple(value.levels), tuple(value.codes), tuple(value.names)]
    if isinstance(value, pandas.Index):
        return "Index", [getattr(value, "freqstr", None) or ""], [_values(value), value.name]
    if kind is pandas.Categorical:
        return "Categorical", [], [np.array(value.codes), value.categories, bool(value.ordered)]
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return "pandas array", [str(value.dtype)], list(value)
    if kind is pandas.Timestamp:
        return "Timestamp", [str(value.tz or "")], [np.array(value.asm8)]
    if kind is pandas.Timedelta:
        return "Timedelta", [], [np.array(value.asm8)]
    if kind is pandas.Period:
        return "Period", [value.freqstr], [value.ordinal]
    return ("missing", [], [value is pandas.NaT]) if value is pandas.NA or value is pandas.NaT else None


def _values(column: Any) -> Any:
    return np.array(column) if isinstance(column.dtype, np.dtype) else column.array


def _frame(index: Any, columns: Any, *arrays: Any) -> Any:
    series = {rank: _pandas().Series(array, dtype=array.dtype) for rank, array in enumerate(arrays)}
    return _pandas().DataFrame(series, index=range(len(index))).set_axis(index).set_axis(columns, axis=1)


def _index(frequency: str, values: Any, name: Any) -> Any:
    index = _pandas().Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency else index


def _timestamp(zone: str, instant: np.ndarray) -> Any:
    naive = _pandas().Timestamp(instant[()])
    return naive.tz_localize("UTC").tz_convert(zone) if zone else naive


BUILDERS: dict[str, Callable[..., Any]] = {
    "DataFrame": _frame,
    "Series": lambda values, index, name: _pandas().Series(values, index, values.dtype, name),
    "RangeIndex": lambda start, stop, step, name: _pandas().RangeIndex(start, stop, step, name=name),
    "MultiIndex": lambda levels, codes, names: _pandas().MultiIndex(levels, codes, names=names),
    "Index": _index,
    "Categorical": lambda codes, categories, ordered: _pandas().Categorical.from_codes(codes, categories, ordered),
    "pandas array": lambda dtype, *items: _pandas().array(list(items), dtype=dtype),
    "Timestamp": _timestamp,
    "Timedelta": lambda span: _pandas().Timedelta(span[()]),
    "Period": lambda frequency, ordinal: _pandas().Period(ordinal=ordinal, freq=frequency),
    "missing": lambda is_time: _pandas().NaT if is_time else _pandas().NA,
}
