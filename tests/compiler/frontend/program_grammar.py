"""Generates Python source from a grammar, and compares its behaviour under `jit` with plain Python's.

A program defines state, a function `step` that reads and writes it, and a sequence of calls and mutations.
`python -m tests.compiler.frontend.program_grammar START STOP` checks the programs with those seeds.

In a template, `@` is the operand, `$` a new value, and `#` a suffix that makes a global name unique.
"""

import collections
import functools
import random
import sys
import textwrap
import types
import warnings
from typing import NamedTuple

import numpy as np

from tinygrad_nn import Tensor, jit

PRELUDE = """\
import collections, contextlib, dataclasses, enum, functools, itertools, math, operator, types
import numpy as np
from tinygrad_nn import Tensor, no_grad
TABLE, SHARED, weight = np.arange(8.0), np.ones(2), Tensor(np.ones(2), requires_grad=True)
log, held = [], SHARED
"""


class Container(NamedTuple):
    """A type that holds one value. Alternative templates are separated by ` | `."""

    constructor: str
    reads: str
    writes: str = ""
    mutations: str = ""  # other changes that can alter what a read gives
    definition: str = ""


BOX = "class Box#:\n def __init__(self, value): self.value = value\n"
ATTRIBUTE_READS = "@.value | getattr(@, 'val' + 'ue'[:]) | getattr(@, 'value', None)"
ATTRIBUTE_WRITES = "@.value = $ | setattr(@, 'value', $)"
DICT_READS = "@['k'] | @.get('k') | [*@.values()][0] | {**@}['k'] | dict(@)['k'] | next(iter(@.items()))[1]"
DICT_WRITES = "@['k'] = $ | @.update(k=$) | @.__setitem__('k', $)"
LIST_READS = "@[0] | @[-1] | [*@][0] | next(iter(@)) | next(reversed(@)) | operator.itemgetter(0)(@)"
CONTAINERS = [
    Container(
        "[$]",
        f"{LIST_READS} | @[:1][0] | (@ + [])[0] | @.copy()[0] | (lambda *items: items[0])(*@)",
        "@[0] = $ | @[:] = [$] | operator.setitem(@, 0, $) | list.__setitem__(@, 0, $)",
        "@.append($) | @.insert(0, $) | @.__iadd__([$])",
    ),
    Container("($,)", f"{LIST_READS} | (@ * 2)[1]"),
    Container("collections.deque([$], 2)", LIST_READS, "@[0] = $", "@.append($) | @.appendleft($)"),
    Container("{'k': $}", f"{DICT_READS} | (lambda k, **rest: k)(**@)", DICT_WRITES, "@['other'] = $"),
    Container(
        "{(1, 2): $}",
        "@[1, 2] | @.get((1, 2)) | @.get((3, 4), @[1, 2])", "@[1, 2] = $", "@[3, 4] = $",
    ),
    Container("{'k': $}", "@.get('other', @['k'])", "@['k'] = $", "@['other'] = $ | @.pop('other', 0)"),
    Container(
        "collections.OrderedDict(k=$)", DICT_READS, DICT_WRITES, "@['other'] = $; @.move_to_end('k')"
    ),
    Container("collections.defaultdict(float, k=$)", DICT_READS, DICT_WRITES, "@['other']"),
    Container("collections.ChainMap({}, {'k': $})", DICT_READS, "@['k'] = $ | @.maps[1]['k'] = $"),
    Container("collections.UserDict(k=$)", DICT_READS, DICT_WRITES),
    Container("collections.UserList([$])", LIST_READS, "@[0] = $", "@.append($)"),
    Container("types.MappingProxyType({'k': $})", DICT_READS),
    Container("types.SimpleNamespace(value=$)", f"{ATTRIBUTE_READS} | vars(@)['value']", ATTRIBUTE_WRITES),
    Container("slice($, None)", "@.start"),
    Container("ValueError($)", "@.args[0]", "@.args = ($,)"),
    Container("functools.partial(lambda k: k, k=$)", "@() | @.keywords['k']", "@.keywords['k'] = $"),
    Container("(lambda v: lambda: v)($)", "@()", "", "@.__closure__[0].cell_contents = $"),
    Container("lambda v=$: v", "@()", "@.__defaults__ = ($,)"),
    Container("lambda *, v=$: v", "@()", "", "@.__kwdefaults__['v'] = $ | @.__kwdefaults__ = {'v': $}"),
    Container("{'k': $}.get", "@('k') | next(map(@, 'k'))", "", "@.__self__['k'] = $"),
    Container(
        "Pair#($, 0)", "@.value | @[0] | @._asdict()['value'] | @._replace(other=1).value",
        definition="Pair# = collections.namedtuple('Pair#', 'value other')",
    ),
    Container(
        "Box#($)",
        f"{ATTRIBUTE_READS} | vars(@)['value'] | @.__dict__['value'] | object.__getattribute__(@, 'value')",
        f"{ATTRIBUTE_WRITES} | vars(@)['value'] = $ | @.__dict__.update(value=$)",
        "@.__dict__ = {'value': $} | Box#.value = property(lambda self, v=$: v, lambda self, v: None)",
        BOX,
    ),
    Container("Box#($)", ATTRIBUTE_READS, ATTRIBUTE_WRITES, "", BOX + " __slots__ = ('value',)"),
    Container(
        "Record#($)", f"{ATTRIBUTE_READS} | dataclasses.replace(@).value", ATTRIBUTE_WRITES, "",
        "@dataclasses.dataclass\nclass Record#:\n value: object",
    ),
    Container(
        "Record#($)", ATTRIBUTE_READS, "object.__setattr__(@, 'value', $)", "",
        "@dataclasses.dataclass(frozen=True, slots=True)\nclass Record#:\n value: object",
    ),
    Container(
        "Child#($)",
        "@.get() | Box#.get(@) | @.view | super(Child#, @).get() | @() | @[0] | -@ | [*@][0] | 1 + @",
        "@.view = $ | @.set($) | @[0] = $",
        "Box#.get = lambda self, v=$: v | Child#.get = lambda self, v=$: v | @.get = lambda v=$: v"
        " | @.__class__ = Other#; Other#.default = $ | Box#.__neg__ = lambda self, v=$: v",
        BOX + " def get(self): return self.value\n def set(self, value): self.value = value\n"
        " view = property(get, set)\n __call__ = __neg__ = get\n"
        " def __getitem__(self, index): return self.get()\n def __radd__(self, other): return self.value\n"
        " def __setitem__(self, index, value): self.set(value)\n def __iter__(self): yield self.value\n"
        "class Child#(Box#):\n def get(self): return super().get()\n"
        "class Other#(Child#):\n def get(self): return self.default",
    ),
    Container(
        "type('Child', (type('Base', (Root#,), {'items': [$]}),), {})()",
        "@.items[0] | type(@).items[0] | @.__class__.items[0] | @.get()",
        "@.items[0] = $ | type(@).items = [$]",
        "@.items = [$] | type(@).__base__.items = [$] | vars(@).clear()",
        "class Root#:\n @classmethod\n def get(cls): return cls.items[0]",
    ),
    Container(
        "Box#($)", ATTRIBUTE_READS, ATTRIBUTE_WRITES, "Field#.__get__ = lambda self, item, cls, v=$: v",
        "class Field#:\n def __get__(self, item, cls): return item.hidden\n"
        " def __set__(self, item, value): item.hidden = value\n" + BOX + " value = Field#()",
    ),
    Container(
        "Box#($)", "@.alias | getattr(@, 'alias')", "@.value = $",
        "@.alias = $ | Box#.alias = [$]; del Box#.alias",
        BOX + " def __getattr__(self, name):\n  if name != 'alias': raise AttributeError(name)\n"
        "  return self.value",
    ),
    Container(
        "Box#($)", ATTRIBUTE_READS, ATTRIBUTE_WRITES, "",
        BOX + " def __getattribute__(self, name): return super().__getattribute__(name)\n"
        " def __setattr__(self, name, value): super().__setattr__(name, value)",
    ),
    Container(
        "Box#($)", "@.cached", "", "@.value = $ | @.value = $; vars(@).pop('cached', 0)",
        BOX + " @functools.cached_property\n def cached(self): return self.value",
    ),
    Container("Items#([$])", LIST_READS, "@[0] = $", "@.append($)", "class Items#(list): pass"),
    Container(
        "Items#(k=$)", f"{DICT_READS} | @['missing'] | @.k", DICT_WRITES, "@['missing'] = $",
        "class Items#(dict):\n def __missing__(self, key): return self['k']\n __getattr__ = dict.get",
    ),
    Container(
        "make#(types.ModuleType('settings'), $)", ATTRIBUTE_READS, ATTRIBUTE_WRITES, "",
        "def make#(item, value):\n item.value = value\n return item",
    ),
    Container(
        "make#(lambda: 0, $)", ATTRIBUTE_READS, ATTRIBUTE_WRITES, "",
        "def make#(item, value):\n item.value = value\n return item",
    ),
    Container(
        "make#($)", "@[0]()", "@[1]($)", "",
        "def make#(value):\n def store(new):\n  nonlocal value\n  value = new\n return lambda: value, store",
    ),
]  # fmt: skip
NUMBER_CONTAINERS = [
    Container(
        "{$}",
        "max(@) | sum(@) | len(@) | (2 in @) | len(@ & {1, 2})", "@.add($)", "@.clear(); @.add($)",
    ),
    Container("frozenset([$])", "max(@) | (1 in @)"),
    Container(
        "[$]",
        "sum(@) | len(@) | (1 in @) | @.count(2) | (@ == [1]) | len(str(@))", "@[0] = $", "@ += [$]",
    ),
    Container("collections.Counter(k=$)", "@['k'] | @['other'] | @.total()", "@['k'] = $", "@['other'] = $"),
    Container("bytearray([int($)])", "@[0] | len(@)", "@[0] = int($)"),
    Container("'a' * int($)", "len(@) | @.count('a') | (@ == 'a')"),
    Container("itertools.count($)", "next(@)"),
    Container("(v for v in [$] * 99)", "next(@)"),
    Container(
        "np.full(2, float($))",
        "@[0] | @.sum() | float(@[1]) | len(@) | @.T[0] | @.tolist()[0] | np.max(@)",
        "@[0] = $ | @.fill($) | @[:][0] = $ | np.add(SHARED, $, out=@) | np.asarray(@)[...] = $",
    ),
    Container("Tensor(float($))", "@.item()", "@.data = np.array(float($)) | @.data[...] = $"),
    Container(
        "Mode#(int($) % 2)", "@.value | (@ is Mode#.ON) | len(@.name)",
        definition="class Mode#(enum.Enum):\n OFF = 0\n ON = 1",
    ),
]  # fmt: skip
# (expression for the argument `extra`, expressions that read it, definition)
ARGUMENTS = [
    ("range($, $ + 2)", "@[0] | sum(@) | TABLE[@].sum() | @.start", ""),
    ("slice($, $ + 2)", "TABLE[@].sum() | [1, 2, 3, 4, 5, 6][@][0] | @.stop", ""),
    ("Box#($).get", "@() | @.__self__.value", BOX + " def get(self): return self.value"),
    ("boxes#[$].get", "@()", BOX + " def get(self): return self.value\nboxes# = [*map(Box#, range(4))]"),
    ("{$: 1}", "sum(@) | (1 in @) | @.get(2, 0)", ""),
    ("[0, False, 0.0, -0.0][$]", "len(str(@)) | math.copysign(1, @) | isinstance(@, int) | (@ is False)", ""),
    ("[None, 'a', b'a', ...][$]", "(@ is None) | (@ == 'a') | isinstance(@, str)", ""),
    ("[int, float, abs, math.sqrt][$]", "@(2.25) | (@ is int)", ""),
    ("[[1]] * 2 if $ % 2 else [[1], [1]]", "(@[0] is @[1]) | len(@)", ""),
    ("log if $ % 2 else []", "(@ is log) | len(@) | bool(@)", ""),
    ("dict.fromkeys('ab' if $ % 2 else 'ba', 1)", "([*@][0] == 'a') | @['a']", ""),
]
ARRAY_TESTS = (
    "x is y | x is not y | x is SHARED | isinstance(x, np.ndarray) | isinstance(x, Tensor)"
    " | type(x) is Tensor"
    " | type(x) is type(y) | hasattr(x, 'grad') | hasattr(x, 'flags') | isinstance(n, int) | type(n) is float"
    " | np.isscalar(n) | callable(x) | x is None | x.ndim == 1 | len(x) > 1 | n > 1 | n == 2 | n in (0, 1)"
    " | x.sum() > 2 | x.__class__ is np.ndarray | isinstance(x.sum(), float) | hasattr(n, 'shape')"
    " | x.dtype == np.float64 | id(x) == id(y) | len(str(n)) > 1 | type(x).__name__ == 'ndarray'"
    " | getattr(x, 'requires_grad', None) is None | isinstance(x * 2, Tensor) | n in {1: 0}"
)
EXPRESSIONS = (
    "(@ + $) | max(@, $) | (lambda v: v + $)(@) | (lambda v=@: v)() | sum(v for v in (@, $)) | [@, $][-1]"
    " | sum([v * 2 for v in [@] if v]) | {'a': @}['a'] | (@ or $) | (@ and $) | (@, $)[0] | abs(-@)"
    " | sorted([@, $], key=lambda v: -v)[0] | sum(map(lambda v: v + @, [1, 2])) | len(f'{@:.1f}')"
    " | functools.reduce(operator.add, [@, $]) | math.floor(@) | types.SimpleNamespace(v=@).v"
    " | sum(a * b for a, b in zip([@], itertools.repeat(2))) | float(@) | (@ < $) | next(iter([]), @)"
)
# Each may raise, depending on the values of state or of the arguments.
RAISING_STATEMENTS = (
    "total += 1 / float(@) | total += [1, 2][int(@)] | total += {0: 1, 2: 3}[@] | assert @ != 1, 'one'"
    " | if @ > 1: raise ValueError('large') | 1 / n | [1, 2][n] | TABLE[n * 3] | math.sqrt(n - 1)"
    " | x.missing | x.grad | n.shape | len(n)"
    " | x.reshape(3) | int(x[0] * np.inf)"
)
# Each raises if `x[0]` is 0, which no signature or guard covers.
VALUE_DEPENDENT_STATEMENTS = (
    "np.linalg.cholesky(x[:1, None]) | np.linalg.inv(x[:1, None]) | (weight / x).sum().backward()"
    " | 1 / x[0].item()"
)
RESULTS = (
    "out | out | out | (out, total) | (out, out) | [out, x] | {'out': out, 'y': y} | (out, x[:1])"
    " | (out, extra)"
    " | (out, out[:1]) | [[out]] * 2 | (out, SHARED) | (out, weight) | (out, n) | (out, log) | (out, [], {})"
    " | (out, @) | (out, [@]) | (out, None, 'text', range(2)) | (out, x.reshape(2)) | (out, np.asarray(y))"
    " | types.SimpleNamespace(out=out) | collections.OrderedDict(out=out) | (out, TABLE[:2])"
    " | (out, np.ones(2))"
    " | (out, weight.data) | (out, weight.grad) | (out, x + 0) | (out, +x) | (x, @) | (extra, log, out)"
)
ARRAY_STATEMENTS = (
    "x = x * 2 | x, y = y, x | x += 1 | y[0] = 1 | x = x.copy(); x += 1 | x = x * n | x = x * SHARED"
    " | weight.grad = None; (weight * x).sum().backward() | (weight * x).sum().backward()"
    " | x = x * held | weight.data += 1 | x = x * weight.data | alias = x = x * 2; alias += 1"
)
GLOBAL_MUTATIONS = (
    "SHARED[0] += 1 | TABLE += 1 | weight.data += 1 | log.append(0) | held = weight.data | held = weight.grad"
    " | held += 1"
)
ARRAY_PAIRS = ["a, b"] * 4 + ["a, a", "SHARED, b", "a, a[:]", "Tensor(a), Tensor(b)", "*[Tensor(a)] * 2"]


class Variable(NamedTuple):
    """A number in nested containers. `containers[0]` is the outermost."""

    root: str
    containers: list[Container]


class Program(NamedTuple):
    definitions: str
    actions: list[str]  # statements, of which those that call `step` assign to `result`

    def __str__(self):
        return "\n".join([self.definitions, *self.actions])


def fill_template(template, operand="", value=""):
    return "".join({"@": operand, "$": value}.get(character, character) for character in template)


def indent_block(lines):
    return textwrap.indent("\n".join(lines), " ")


class ProgramGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.definitions = [PRELUDE]
        self.variables = [self.define_variable(f"state{index}") for index in range(self.random.randint(1, 2))]
        self.extra_template, self.extra_reads = self.define_argument()

    def choose_template(self, alternatives):
        return self.random.choice(alternatives.split(" | "))

    def choose_number(self):
        return self.random.choice(["0", "1", "2", "3", "1.0", "2.0"])

    def define_container(self, choices):
        suffix = str(len(self.definitions))
        container = Container(*[field.replace("#", suffix) for field in self.random.choice(choices)])
        self.definitions.append(container.definition)
        return container

    def define_containers(self, depth):
        containers = [self.define_container(CONTAINERS) for _ in range(depth)]
        if self.random.random() < 0.25:
            containers.append(self.define_container(NUMBER_CONTAINERS))
        return containers

    def define_variable(self, name):
        containers = self.define_containers(self.random.randint(0, 2))
        self.definitions.append(f"{name} = {self.build_value(containers, '1')}")
        return Variable(name, containers)

    def define_argument(self):
        """The template of the argument `extra`, and a function that generates a read of it."""
        kind = self.random.choice(["listed", "temporary", "state"])
        if kind == "listed":
            template, reads, definition = (field.replace("#", "") for field in self.random.choice(ARGUMENTS))
            self.definitions.append(definition)
            return template, lambda: fill_template(self.choose_template(reads), "extra")
        root, containers = self.variables[0] if kind == "state" else (None, self.define_containers(1))
        self.variables.append(Variable("extra", containers))
        return root or self.build_value(containers, "$"), lambda: self.build_read("extra", containers)

    def build_value(self, containers, value):
        for container in reversed(containers):
            value = f"({fill_template(container.constructor, value=value)})"
        return value

    def build_read(self, expression, containers):
        for container in containers:
            expression = fill_template(self.choose_template(container.reads), expression)
            expression = f"({expression})"
        return expression

    def generate_store(self, variable, value, include_mutations):
        """A statement that replaces the value at a random depth."""
        root, containers = variable
        depth = self.random.randint(0, len(containers))
        for index in reversed(range(depth)):
            container = containers[index]
            templates = [container.writes, container.mutations * include_mutations]
            if templates := [template for template in templates if template]:
                template = self.choose_template(self.random.choice(templates))
                new_value = self.build_value(containers[index + 1 :], value)
                target = self.build_read(root, containers[:index])
                return f"target = {target}; {fill_template(template, 'target', new_value)}"
        return f"{root} = {self.build_value(containers, value)}"

    def generate_expression(self, depth=2):
        kind = self.random.random()
        if depth and kind < 0.25:
            operand = f"({self.generate_expression(depth - 1)})"
            return fill_template(self.choose_template(EXPRESSIONS), operand, self.choose_number())
        if depth and kind < 0.35:
            return f"({self.generate_expression(depth - 1)} if {self.generate_condition()} else 2)"
        if kind < 0.5:
            return self.extra_reads()
        return self.build_read(*self.random.choice(self.variables))

    def generate_condition(self):
        if self.random.random() < 0.4:
            return self.choose_template(ARRAY_TESTS)
        root, containers = self.random.choice(self.variables)
        if self.random.random() < 0.25:
            operand = self.build_read(root, containers[: self.random.randint(0, len(containers))])
            tests = "@ | isinstance(@, (int, list)) | @ is extra | hasattr(@, 'alias') | type(@) is float"
            return fill_template(self.choose_template(tests), operand)
        return f"{self.generate_expression(0)} {self.choose_template('> 1 | == 1 | != 2')}"

    def generate_block(self, depth):
        return indent_block([self.generate_statement(depth) for _ in range(self.random.randint(1, 2))])

    def generate_statement(self, depth):
        simple = {
            self.generate_addition: 8,
            self.generate_external_store: 1,
            self.generate_local_store: 1.5,
            lambda: self.choose_template(ARRAY_STATEMENTS): 1,
        }
        compound = (
            self.generate_if,
            self.generate_loop,
            self.generate_try,
            self.generate_with,
            self.generate_match,
            self.generate_function,
        )
        rules = simple | {functools.partial(rule, depth - 1): 1.5 for rule in compound if depth}
        return self.random.choices([*rules], [*rules.values()])[0]()

    def generate_addition(self):
        return f"total += {self.generate_expression()}"

    def generate_external_store(self):
        variable = self.random.choice(self.variables)
        value = self.choose_template(f"1 | 1 | n | (x > 2).sum().item() | {self.build_read(*variable)}")
        if self.random.random() < 0.1:
            return f"log.append({value})"
        return self.generate_store(variable, value, include_mutations=False)

    def generate_local_store(self):
        variable = Variable("local", self.define_containers(1))
        value = self.build_value(variable.containers, f"({self.generate_expression(0)})")
        store = self.generate_store(variable, self.choose_number(), include_mutations=False)
        return f"local = {value}\n{store}\ntotal += {self.build_read(*variable)}"

    def generate_if(self, depth):
        alternative = self.choose_template("total += 1 | total += 1 | return x * total | pass")
        return (
            f"if flag := ({self.generate_condition()}):\n{self.generate_block(depth)}\nelse:\n {alternative}"
        )

    def generate_loop(self, depth):
        headers = (
            "for index in range(2): | for index in range(min(int(@), 2)): | for index, _ in enumerate([@]):"
            " | for index in range(n): | items# = [1, 2]\nwhile items# and items#.pop() > @:"
        )
        template = self.choose_template(headers).replace("#", str(depth))  # nested loops share no list
        header = fill_template(template, self.generate_expression(0))
        jump = f" if {self.generate_condition()}: {self.choose_template('break | continue')}\n"
        return f"{header}\n{jump * (self.random.random() < 0.3)}{self.generate_block(depth)}"

    def generate_raising_statement(self):
        if self.random.random() < 0.4:
            return self.choose_template(VALUE_DEPENDENT_STATEMENTS)
        return fill_template(self.choose_template(RAISING_STATEMENTS), self.generate_expression(0))

    def generate_try(self, depth):
        clauses = (
            "except Exception: | except Exception: | except: | except (ValueError, KeyError): | finally:"
        )
        clause = self.choose_template(clauses)
        return (
            f"try:\n {self.generate_raising_statement()}\n total += 7\n{clause}\n{self.generate_block(depth)}"
        )

    def generate_with(self, depth):
        suffix, operand = str(len(self.definitions)), self.build_read(*self.variables[0])
        managers = [
            ("no_grad()", ""),
            ("contextlib.nullcontext()", ""),
            ("contextlib.suppress(Exception)", ""),
            ("np.errstate(all='ignore')", ""),
            (
                "manage#()",
                "@contextlib.contextmanager\ndef manage#():\n try: yield\n except ValueError: pass",
            ),
            (
                "Manager#()",
                f"class Manager#:\n def __enter__(self): pass\n def __exit__(self, *error): return {operand}",
            ),
        ]
        manager, definition = (field.replace("#", suffix) for field in self.random.choice(managers))
        self.definitions.append(definition)
        raising = f"\n {self.generate_raising_statement()}\n total += 7" * (self.random.random() < 0.5)
        return f"with {manager}:\n{self.generate_block(depth)}{raising}"

    def generate_match(self, depth):
        root, containers = self.random.choice(self.variables)
        subject = self.choose_template(f"x | n | extra | {root} | {self.build_read(root, containers)}")
        patterns = (
            "int() | float() | np.ndarray() | Tensor() | [1] | [_, *_] | {'k': 1} | object(value=1) | None"
            " | object(shape=(2,)) | int(1) | object(alias=_)"
        )
        case = f"case {self.choose_template(patterns)}:\n{self.generate_block(depth)}"
        return f"match {subject}:\n{indent_block([case, 'case _: total += 3'])}"

    def generate_function(self, depth):
        name = f"inner{depth}"
        ending, call = self.random.choice(
            [
                ("return 1", "@()"),
                ("yield 1", "sum(@())"),
                ("yield from [1, 2]", "next(@())"),
                ("yield 1", "len([*@()])"),
            ]
        )
        body = f" nonlocal total, x, y, extra\n{self.generate_block(depth)}\n {ending}"
        return f"def {name}():\n{body}\nincrement = {fill_template(call, name)}\ntotal += increment"

    def generate_call(self, array_pairs):
        first, number, index = (self.random.choice(values) for values in ([0, 1, 1, 3], range(4), range(4)))
        extra = fill_template(self.extra_template, value=str(index))
        arguments = f"{self.random.choice(array_pairs)}, {number}, {self.choose_template(' | extra=')}{extra}"
        return f"a, b = np.array([{first}.0, 1.0]), np.ones(2); result = step({arguments})"

    def generate_mutation(self):
        if self.random.random() < 0.2:
            return self.choose_template(GLOBAL_MUTATIONS)
        variable = self.random.choice([variable for variable in self.variables if variable.root != "extra"])
        return self.generate_store(variable, self.choose_number(), include_mutations=True)

    def generate_program(self):
        statements = [self.generate_statement(2) for _ in range(self.random.randint(1, 3))]
        root, containers = self.random.choice(self.variables)
        operand = self.build_read(root, containers[: self.random.randint(0, len(containers))])
        result = fill_template(self.choose_template(RESULTS), operand)
        body = ["global state0, state1", "total = 1.0", *statements, "out = x * total", f"return {result}"]
        self.definitions.append(f"def step(x, y, n, extra):\n{indent_block(body)}")
        array_pairs = self.random.sample(ARRAY_PAIRS, self.random.choice([1, 1, 2]))
        actions = []
        for _ in range(5):
            actions.append(self.generate_call(array_pairs))
            if self.random.random() < 0.5:
                actions.append(self.generate_mutation())
        return Program("\n".join(filter(None, self.definitions)), actions)


def generate_program(seed):
    return ProgramGenerator(seed).generate_program()


class StateDescriber:
    """Converts an object graph to nested lists that are equal if types, values and aliasing are."""

    def __init__(self):
        self.visited = {}  # id -> (index, object)
        self.arrays = []

    def describe_object(self, item):
        cls = type(item)
        if issubclass(cls, float | np.floating):
            return cls.__name__, f"{item + 0.0:.9g}"
        if item is None or issubclass(cls, int | complex | str | bytes | range | np.generic):
            return cls.__name__, repr(item)
        if cls is tuple:  # an immutable object's identity is not specified
            return [self.describe_object(child) for child in item]
        if id(item) in self.visited and cls not in (slice, frozenset, types.MethodType):
            return "alias", self.visited[id(item)][0]
        if cls not in (slice, frozenset, types.MethodType):
            self.visited[id(item)] = len(self.visited), item
        if cls is np.ndarray:
            overlaps = [index for index, array in enumerate(self.arrays) if np.shares_memory(item, array)]
            self.arrays.append(item)
            return str(item.dtype), overlaps, self.describe_object(item.tolist())
        if issubclass(cls, Tensor):  # a proxy is a Tensor too, where Python has an array or a number
            gradient = item.grad if item.is_parameter else None
            return "Tensor", item.requires_grad, self.describe_object((item.data.tolist(), gradient))
        return cls.__name__, [self.describe_object(child) for child in get_referents(item)]


def get_referents(item):
    cls = type(item)
    if cls is types.FunctionType:
        cells = [cell.cell_contents for cell in item.__closure__ or () if item.__module__ == "program"]
        return item.__defaults__, item.__kwdefaults__, vars(item).get("value"), *cells
    if issubclass(cls, type):
        return (vars(item).get("items"), item.__base__) if item.__module__ == "program" else ()
    if cls is types.ModuleType:
        return (vars(item).get("value"),)
    if cls in (set, frozenset):
        return sorted(item)
    if issubclass(cls, dict | types.MappingProxyType):
        return item.items()
    if issubclass(cls, list | tuple | collections.deque | bytearray):
        return item
    names = ("__dict__", "value", "start", "stop", "args", "keywords", "__self__")
    return [*([cls] if cls.__module__ == "program" else []), *[get_attribute(item, name) for name in names]]


def get_attribute(item, name):
    try:
        return object.__getattribute__(item, name)
    except AttributeError:
        return None


def compile_at_first_call(function):
    jitted = jit(function)
    jitted.expected_call_count = 10**6
    return jitted


def run_program(program, transform):
    """The exception and the reachable state after each action, and how many calls ran compiled."""
    namespace = {"__name__": "program"}
    exec(compile(program.definitions, "<program>", "exec"), namespace)
    step = namespace["step"] = transform(namespace["step"])
    names = ("result", "a", "b", "state0", "state1", "TABLE", "SHARED", "weight", "log", "held")
    observations, compiled_count, results = [], 0, []
    for action in program.actions:
        exception = namespace["result"] = None
        try:
            exec(action, namespace)
            compiled_count += "step(" in action and getattr(step, "backend", None) == "native"
        except Exception as error:
            exception = type(error).__name__, str(error)
        results.append(namespace["result"])  # a later call must not overwrite or reuse an earlier result
        observations.append((exception, StateDescriber().describe_object(tuple(map(namespace.get, names)))))
    observations.append((None, StateDescriber().describe_object(results)))
    return observations, compiled_count


def check_program(program, transform=compile_at_first_call):
    """A description of the first difference from plain Python or None, and how many calls ran compiled."""
    with warnings.catch_warnings(action="ignore"):
        expected, _ = run_program(program, lambda function: function)
        actual, compiled_count = run_program(program, transform)
    actions = [*program.actions, "all results"]
    for index, (action, *outcomes) in enumerate(zip(actions, expected, actual, strict=True)):
        if outcomes[0] != outcomes[1]:
            return f"action {index}: {action}\nexpected {outcomes[0]}\nactual   {outcomes[1]}", compiled_count
    return None, compiled_count


def check_seeds(start, stop):
    """Prints each failure and a summary. Returns the number of failures."""
    failure_count = compiled_program_count = 0
    for seed in range(start, stop):
        program = generate_program(seed)
        difference, compiled_count = check_program(program)
        compiled_program_count += compiled_count > 0
        if difference:
            failure_count += 1
            print(f"=== seed {seed}\n{str(program).removeprefix(PRELUDE)}\n--- {difference}", flush=True)
    fraction = compiled_program_count / (stop - start)
    print(f"{stop - start} programs, {failure_count} failures, {fraction:.1%} ran compiled")
    return failure_count


if __name__ == "__main__":
    sys.exit(check_seeds(int(sys.argv[1]), int(sys.argv[2])) > 0)
