"""The LLVM text of the function by which Python calls a kernel.

It checks and unpacks the arguments, lets go of the GIL, calls `@body(arguments, results)` on two
tables of words, and makes Python objects of the results. Its first parameter is a tuple: the
function to call if the arguments do not fit, and then their `signature.checked_objects`.
"""

import itertools
from collections.abc import Iterator

from factree.runtime.signature import Array, Group, Kind

# Places in Python's objects, and in NumPy's arrays, whose layout is the same in NumPy 1 and 2.
_HEADER = object.__basicsize__
_CLASS = _HEADER - 8
_TUPLE_ITEMS = tuple.__basicsize__
_DATA, _AXIS_COUNT, _SHAPE, _DTYPE, _FLAGS = (_HEADER + 8 * word for word in (0, 1, 2, 5, 6))
_C_CONTIGUOUS = 1
_EQUAL = 2

_HELPERS = f"""
@PyExc_IndexError = external global ptr
@failure = private constant [23 x i8] c"index is out of bounds\\00"
declare ptr @PyErr_Occurred()
declare void @PyErr_SetString(ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyObject_CallObject(ptr, ptr)
declare i32 @PyObject_IsTrue(ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @Py_BuildValue(ptr, ...)
declare void @Py_DecRef(ptr)
declare i32 @body(ptr, ptr)

define internal i1 @read_array(ptr %object, ptr %expected, ptr %words) noinline optsize {{
  %class_at = getelementptr i8, ptr %object, i64 {_CLASS}
  %class = load ptr, ptr %class_at
  %wanted_class = load ptr, ptr %expected
  %is_array = icmp eq ptr %class, %wanted_class
  br i1 %is_array, label %layout, label %misfit
layout:
  %flags_at = getelementptr i8, ptr %object, i64 {_FLAGS}
  %flags = load i32, ptr %flags_at
  %bit = and i32 %flags, {_C_CONTIGUOUS}
  %is_contiguous = icmp ne i32 %bit, 0
  br i1 %is_contiguous, label %identity, label %misfit
identity:
  %dtype_at = getelementptr i8, ptr %object, i64 {_DTYPE}
  %dtype = load ptr, ptr %dtype_at
  %wanted_at = getelementptr i8, ptr %expected, i64 8
  %wanted = load ptr, ptr %wanted_at
  %same = icmp eq ptr %dtype, %wanted
  br i1 %same, label %fit, label %equality
equality:
  %answer = call i32 @PyObject_RichCompareBool(ptr %dtype, ptr %wanted, i32 {_EQUAL})
  %equal = icmp eq i32 %answer, 1
  br i1 %equal, label %fit, label %misfit
fit:
  %data_at = getelementptr i8, ptr %object, i64 {_DATA}
  %data = load ptr, ptr %data_at
  store ptr %data, ptr %words
  %axes_at = getelementptr i8, ptr %object, i64 {_AXIS_COUNT}
  %axes = load i32, ptr %axes_at
  %shape_at = getelementptr i8, ptr %object, i64 {_SHAPE}
  %shape = load ptr, ptr %shape_at
  br label %count
count:
  %axis = phi i32 [0, %fit], [%next_axis, %multiply]
  %size = phi i64 [1, %fit], [%next_size, %multiply]
  %more = icmp slt i32 %axis, %axes
  br i1 %more, label %multiply, label %done
multiply:
  %extent_at = getelementptr i64, ptr %shape, i32 %axis
  %extent = load i64, ptr %extent_at
  %next_size = mul i64 %size, %extent
  %next_axis = add i32 %axis, 1
  br label %count
done:
  %size_at = getelementptr i64, ptr %words, i64 1
  store i64 %size, ptr %size_at
  ret i1 true
misfit:
  ret i1 false
}}
"""

# By the letter of a scalar's dtype: the type that Python's function returns, and that function.
_READERS = {
    "b": ("i32", "PyObject_IsTrue"),
    "i": ("i64", "PyLong_AsLongLong"),
    "u": ("i64", "PyLong_AsUnsignedLongLongMask"),
    "f": ("double", "PyFloat_AsDouble"),
}
_FORMATS = {"b": "N", "i": "L", "u": "K", "f": "d"}


class _Entry:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.classes: dict[type, str] = {}  # where the tuple of checked objects has each
        self._names = (f"v{number}" for number in itertools.count())
        self._checked = itertools.count(1)

    def value(self, instruction: str) -> str:
        name = f"%{next(self._names)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def field(self, owner: str, offset: int, kind: str = "ptr") -> str:
        address = self.value(f"getelementptr i8, ptr {owner}, i64 {offset}")
        return self.value(f"load {kind}, ptr {address}")

    def require(self, condition: str, otherwise: str) -> None:
        label = next(self._names)
        self.lines += [f"br i1 {condition}, label %{label}, label %{otherwise}", f"{label}:"]

    def read(self, source: str, kind: Kind, word: int) -> None:
        place = _TUPLE_ITEMS + 8 * next(self._checked)
        expected = self.value(f"getelementptr i8, ptr %context, i64 {place}")
        target = self.value(f"getelementptr i64, ptr %arguments, i64 {word}")
        if isinstance(kind, Array):
            next(self._checked)
            fits = self.value(f"call i1 @read_array(ptr {source}, ptr {expected}, ptr {target})")
            self.require(fits, "misfit")
            return
        classes = self.field(source, _CLASS), self.field(expected, 0)
        self.require(self.value(f"icmp eq ptr {', '.join(classes)}"), "misfit")
        if isinstance(kind, Group):
            self.classes[kind.type] = expected
            size = self.field(source, _HEADER, "i64")
            self.require(self.value(f"icmp eq i64 {size}, {len(kind.members)}"), "misfit")
            for index, (offset, member) in enumerate(kind.offsets()):
                self.read(self.field(source, _TUPLE_ITEMS + 8 * index), member, word + offset)
            return
        returned, reader = _READERS[kind.dtype.kind]
        number = self.value(f"call {returned} @{reader}(ptr {source})")
        if returned == "i32":
            number = self.value(f"zext i32 {number} to i64")
            returned = "i64"
        self.lines.append(f"store {returned} {number}, ptr {target}")

    def results(self, letters: str) -> Iterator[str]:
        """The arguments of Py_BuildValue."""
        for word, letter in enumerate(letters):
            kind = "double" if letter == "f" else "i64"
            number = f"{kind} {self.field('%results', 8 * word, kind)}"
            if letter == "b":
                number = f"ptr {self.value(f'call ptr @PyBool_FromLong({number})')}"
            yield number


def module_text(
    symbol: str, arguments: Group, letters: str, result_class: type | None, keeps_gil: bool = False
) -> str:
    """`letters` are the kinds of the results' dtypes. They make a `result_class`, if one is given.

    A named tuple's class must be among those of the arguments. A very short call keeps the GIL,
    since winning it back from a busy thread takes milliseconds.
    """
    entry = _Entry()
    entry.read("%args", arguments, 0)
    error = entry.value("call ptr @PyErr_Occurred()")  # an integer was too large
    entry.require(entry.value(f"icmp eq ptr {error}, null"), "raise")
    thread = None if keeps_gil else entry.value("call ptr @PyEval_SaveThread()")
    status = entry.value("call i32 @body(ptr %arguments, ptr %results)")
    if thread:
        entry.lines.append(f"call void @PyEval_RestoreThread(ptr {thread})")
    entry.require(entry.value(f"icmp eq i32 {status}, 0"), "failed")
    layout = "".join(_FORMATS[letter] for letter in letters)
    layout = layout if result_class is None else f"({layout})"
    parts = ", ".join(["ptr @layout", *entry.results(letters)])
    result = entry.value(f"call ptr (ptr, ...) @Py_BuildValue({parts})")
    if result_class not in (None, tuple):
        entry.require(entry.value(f"icmp ne ptr {result}, null"), "raise")
        make = entry.value(f"load ptr, ptr {entry.classes[result_class]}")
        plain = result
        result = entry.value(f"call ptr @PyObject_CallObject(ptr {make}, ptr {plain})")
        entry.lines.append(f"call void @Py_DecRef(ptr {plain})")
    body = "\n".join(entry.lines)
    return f"""{_HELPERS}
@layout = private constant [{len(layout) + 1} x i8] c"{layout}\\00"

define ptr @"{symbol}"(ptr %context, ptr %args) {{
%arguments = alloca i64, i64 {arguments.words}
%results = alloca i64, i64 {len(letters)}
{body}
ret ptr {result}
misfit:
%previous_at = getelementptr i8, ptr %context, i64 {_TUPLE_ITEMS}
%previous = load ptr, ptr %previous_at
%answer = call ptr @PyObject_CallObject(ptr %previous, ptr %args)
ret ptr %answer
failed:
%exception = load ptr, ptr @PyExc_IndexError
call void @PyErr_SetString(ptr %exception, ptr @failure)
br label %raise
raise:
ret ptr null
}}
"""
