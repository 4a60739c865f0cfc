"""Renders lowered mods as the C++ structs that the kernels inline.

Only names from our own tables and numbers formatted here reach the source.

A node is computed as rarely as its inputs allow: once per tile of keys if it depends on the key
and the batch alone, once per query row if it does not depend on the key, and else for each pair.

A mod with unrolled rows reads many values for each key. So it also keeps for a tile what depends
on the key and the head, and sums the gradients of those values there.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter

from torch_npu_ext.mods.derivatives import ScoreGradient
from torch_npu_ext.mods.graph import Node, Program, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import INDICES, POINTWISE

FORMATS = {
    "bool": "Plain<u8>",
    "uint8": "Plain<u8>",
    "int8": "Plain<i8>",
    "int16": "Plain<i16>",
    "int32": "Plain<i32>",
    "int64": "Plain<i64>",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "Plain<float>",
    "float64": "Plain<double>",
}
_VECTORS = {"bool": "Bool", "int32": "I32", "int64": "Long", "float32": "F32", "float64": "F64"}
_FUNCTIONS = {op: f"op_{op}" for op in (*POINTWISE, "where")}
_INPUTS = {
    "batch": "splat<Long>(batch)",
    "head": "splat<Long>(head)",
    "q_idx": "splat<Long>(q_idx)",
    "kv_idx": "lane_numbers<Long>() + splat<Long>(first_key + v * kLanes)",
    "score": "score",
    "grad": "grad",
}
_PER_PAIR = frozenset({"kv_idx", "score", "grad"})


def render_captures(program: Program) -> str:
    """The run-time values, in the order in which `launch` packs them."""
    fields = [
        f"View<const {FORMATS[tensor.dtype]}::Raw, {tensor.rank}> t{slot};"
        for slot, tensor in enumerate(program.tensors)
    ]
    fields += [f"i64 ints[{program.int_count + 1}];", f"double floats[{program.float_count + 1}];"]
    return _block("struct Captures", fields, ";")


def render_capture_gradients(program: Program, tensors: Sequence[int]) -> str:
    """Each has a leading dimension of copies."""
    fields = [f"View<double, {program.tensors[slot].rank + 1}> t{slot};" for slot in tensors]
    return _block("struct CaptureGradients", [*fields, "i64 unused;"], ";")


def render_mod(
    name: str,
    program: Program,
    mod: LoweredMod,
    gradient: ScoreGradient | None = None,
    extra_members: Sequence[str] = (),
) -> str:
    renderer = _Renderer(program, gradient.nodes if gradient else mod.nodes, mod.has_rows)
    result_type = _VECTORS[mod.nodes[mod.result].dtype]
    outputs = [mod.result] if mod.fault is None else [mod.result, mod.fault]
    methods = [
        _block(
            f"MOD_INLINE {result_type} value(int v, RealV score, Bool& fault) const",
            [
                *renderer.pair_statements(outputs),
                *([] if mod.fault is None else [f"fault = n{mod.fault};"]),
                f"return n{mod.result};",
            ],
        )
    ]
    if gradient:
        methods += renderer.gradient_members(gradient)
    row = [
        "const Captures& c;",
        f"{'' if mod.has_rows else 'const '}Columns& columns;",
        "i64 batch, head, q_idx;",
        *(["const bool has_columns = columns.move_to_head(head);"] if mod.has_rows else []),
        *renderer.row_members(),
        *methods,
    ]
    members = [
        f"static constexpr bool kCanFault = {'false' if mod.fault is None else 'true'};",
        f"static constexpr bool kIsAbsent = {'true' if mod.role == 'absent' else 'false'};",
        *extra_members,
        renderer.head_columns_struct() if mod.has_rows else renderer.columns_struct(),
        _block("struct Row", row, ";"),
    ]
    return _block(f"struct {name}", members, ";")


def _block(head: str, lines: Iterable[str], tail: str = "") -> str:
    body = "".join(f"  {line}\n" for text in lines for line in text.splitlines())
    return f"{head} {{\n{body}}}{tail}"


class _Renderer:
    def __init__(self, program: Program, nodes: tuple[Node, ...], has_rows: bool) -> None:
        self._program = program
        self._nodes = nodes
        inputs: list[frozenset[str]] = []
        for node in nodes:
            own = frozenset([node.op] if node.op in (*INDICES, *_PER_PAIR) else [])
            inputs.append(own.union(*(inputs[arg] for arg in node.args)))
        self._per_row = {n for n, used in enumerate(inputs) if not used & _PER_PAIR}
        fixed = {"batch", "head"} if has_rows else {"batch"}
        self._per_tile = {n for n, used in enumerate(inputs) if used - fixed == {"kv_idx"}}
        self._by_head = {n for n, used in enumerate(inputs) if "head" in used}
        self._has_rows = has_rows
        self._summed_in_columns: list[int] = []  # loads whose gradients are summed by tile
        # What the code for pairs has asked of the other two levels so far.
        self._from_rows: set[int] = set()
        self._from_columns: set[int] = set()

    def pair_statements(
        self, outputs: Sequence[int], uses: Sequence[tuple[int, str]] = ()
    ) -> list[str]:
        """Each of `uses` is a statement, which follows the node that it names at once.

        The gradients of a row would otherwise all be alive together, and leave the registers.
        """
        order = needed_for(self._nodes, outputs, known=self._per_row | self._per_tile)
        used = {*outputs, *(arg for n in order for arg in self._nodes[n].args)}
        self._from_rows |= used & self._per_row
        self._from_columns |= used & self._per_tile
        fetched = [f"const auto& n{n} = columns.at[v].c{n};" for n in sorted(used & self._per_tile)]
        steps = sorted(
            [*zip(order, self._statements(order), strict=True), *uses], key=itemgetter(0)
        )
        return [*fetched, *(statement for _, statement in steps)]

    def row_members(self) -> list[str]:
        return self._statements(needed_for(self._nodes, self._from_rows))

    def columns_struct(self) -> str:
        kept = sorted(self._from_columns)
        prepare = self._over_tile(kept, [f"at[v].c{n} = n{n};" for n in kept])
        members = [
            self._stored(kept),
            _block("void prepare(const Captures& c, i64 batch, i64 first_key)", prepare),
            "void flush() {}",
        ]
        return _block("struct Columns", members, ";")

    def head_columns_struct(self) -> str:
        """The members that `HeadColumns` in mod_operations.h asks for."""
        kept, summed = sorted(self._from_columns), self._summed_in_columns
        indices = [arg for load in summed for arg in self._nodes[load].args]
        order = needed_for(self._nodes, [*kept, *indices])
        read = {arg for n in order if n in self._per_tile for arg in self._nodes[n].args}
        # Heads that agree on these, as on `h // group`, share their columns.
        deciding = sorted(read & self._by_head - self._per_tile)
        differs = [
            *self._statements(needed_for(self._nodes, deciding)),
            "bool differs = false;",
            *(f"differs |= replace(seen{n}, n{n});" for n in deciding),
            "return differs;",
        ]
        fill = self._over_tile(kept, [f"at[v].c{n} = n{n};" for n in kept])
        members = [
            self._stored(kept, summed),
            *(f"{self._type(n)} seen{n}{{}};" for n in deciding),
            _block("INLINE bool head_differs(const Captures& c, i64 head)", differs),
            _block("INLINE void fill(const Captures& c)", fill),
        ]
        if summed:
            moves = [
                "move_total({}, {}, at[v].total{});".format(*self._gradient_address(load), load)
                for load in summed
            ]
            head = "NOINLINE void move_totals(const Captures& c, const CaptureGradients& gradients)"
            members += [
                "const CaptureGradients* owed_to = nullptr;",
                "i64 copy;",
                _block(head, self._over_tile(indices, moves)),
                "void flush() { if (owed_to) move_totals(*captures, *owed_to); owed_to = {}; }",
            ]
        else:
            members.append("void flush() {}")
        return _block("struct Columns : HeadColumns<Columns, Captures>", members, ";")

    def _stored(self, kept: Sequence[int], summed: Sequence[int] = ()) -> str:
        """What one vector of keys needs lies together, so a row reads memory in order."""
        fields = [f"{self._type(n)} c{n};" for n in kept]
        fields += [f"{self._type(n)} total{n}{{}};" for n in summed]
        return _block("struct", fields, " at[kTileVectors];")

    def _over_tile(self, outputs: Sequence[int], uses: Sequence[str]) -> list[str]:
        """Computes `outputs` for each vector of keys, and runs the statements `uses` on them."""
        order = needed_for(self._nodes, outputs)
        each_vector = [*self._statements([n for n in order if n in self._per_tile]), *uses]
        return [
            *self._statements([n for n in order if n not in self._per_tile]),
            _block("for (int v = 0; v < kTileVectors; ++v)", each_vector),
        ]

    def _gradient_address(self, load: int) -> tuple[str, str]:
        view = f"gradients.t{self._nodes[load].attr}"
        base, offsets = self._address(view, self._nodes[load].args, first_dim=1)
        return f"{base} + copy * {view}.stride[0]", offsets

    def gradient_members(self, gradient: ScoreGradient) -> list[str]:
        """`backward` for each vector of a row, then `finish`."""
        outputs = [gradient.score]
        totals, uses, at_end = [], [], []
        for load, grad in gradient.loads:
            share = f"select(active, n{grad}, {self._type(grad)}{{}})"
            base, offsets = self._gradient_address(load)
            if self._has_rows and load in self._per_tile:
                self._summed_in_columns.append(load)
                use = f"columns.at[v].total{load} += {share};"
            elif offsets:
                outputs += self._nodes[load].args
                use = f"scatter_add({base}, {offsets}, n{grad}, active);"
            else:
                outputs += self._nodes[load].args
                totals.append(f"{self._type(grad)} total{load}{{}};")
                use = f"total{load} += {share};"
                at_end.append(f"add_lanes({base}, total{load});")
            uses.append((max([grad, *self._nodes[load].args]), use))
            outputs.append(grad)
        if self._summed_in_columns:
            at_end.append("columns.owed_to = &gradients, columns.copy = copy;")
        target = "const CaptureGradients& gradients, i64 copy"
        inputs = "int v, RealV score, RealV grad, Bool active"
        body = [*self.pair_statements(outputs, uses), f"return n{gradient.score};"]
        return [
            *totals,
            _block(
                f"MOD_INLINE RealV backward({inputs}, {target})",
                body,
            ),
            _block(f"INLINE void finish({target})", at_end),
        ]

    def _type(self, position: int) -> str:
        return _VECTORS[self._nodes[position].dtype]

    def _statements(self, order: Iterable[int]) -> list[str]:
        return [f"const {self._type(n)} n{n} = {self._expression(self._nodes[n])};" for n in order]

    def _expression(self, node: Node) -> str:
        vector = _VECTORS[node.dtype]
        if node.op in _INPUTS:
            return _INPUTS[node.op]
        if node.op in _FUNCTIONS:
            return f"{_FUNCTIONS[node.op]}({', '.join(f'n{arg}' for arg in node.args)})"
        if node.op == "load":
            return self._load(node)
        if node.op == "cast":
            source = self._nodes[node.args[0]].dtype
            conversion = "from_bool" if source == "bool" else "convert"
            function = "to_bool" if node.dtype == "bool" else f"{conversion}<{vector}>"
            return f"{function}(n{node.args[0]})"
        sign = "-" if node.dtype == "bool" else ""
        return f"splat<{vector}>({sign}{scalar_expression(node)})"

    def _load(self, node: Node) -> str:
        base, offsets = self._address(f"c.t{node.attr}", node.args)
        types = f"<{_VECTORS[node.dtype]}, {FORMATS[self._program.tensors[node.attr].dtype]}>"
        value = f"gather{types}({base}, {offsets})" if offsets else f"read_one{types}({base})"
        return f"to_bool({value})" if node.dtype == "bool" else value

    def _address(self, view: str, indices: Sequence[int], first_dim: int = 0) -> tuple[str, str]:
        """A pointer that is the same for a whole row, and the offsets that differ by lane."""
        base, offsets = [f"{view}.data"], []
        for dim, index in enumerate(indices, first_dim):
            if index in self._per_row:
                base.append(f"n{index}[0] * {view}.stride[{dim}]")
            else:
                offsets.append(f"n{index} * splat<Long>({view}.stride[{dim}])")
        return " + ".join(base), " + ".join(offsets)


def scalar_expression(node: Node) -> str:
    """The C++ for a `constant`, `size`, `int` or `float` node."""
    if node.op == "constant":
        return node.attr.hex() if isinstance(node.attr, float) else f"{node.attr:d}"
    if node.op == "size":
        return "c.t{:d}.size[{:d}]".format(*node.attr)
    return f"c.{ {'int': 'ints', 'float': 'floats'}[node.op] }[{node.attr:d}]"
