"""Decides which tensor of the reference is which of the candidate."""

from collections import Counter
from collections.abc import Sequence

from tensorscope.comparison.matching.call_tensors import paired_call_tensors, surely_paired
from tensorscope.comparison.matching.converted_layers import ConvertedLayers
from tensorscope.comparison.matching.layouts import Adapter
from tensorscope.comparison.matching.module_paths import ModulePaths
from tensorscope.comparison.matching.name_mapping import NameLink, expanded, named_activations
from tensorscope.comparison.matching.op_alignment import aligned, same_code, same_ops
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.rectifiers import merge_rectifiers
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.op_kinds import computes, is_batch_norm, norm_after
from tensorscope.comparison.outline import Activation, Operation, OutlineCall, RunOutline


class Pairing:
    """The pairs of two runs: modules by their paths, then the ops between them by alignment.

    Attributes:
        pairs: In the order in which the reference made them.
        returns: The pairs that each of the reference's calls returns.
        counterparts: For a call of either side, that of the other.
        folded: For a layer whose batch norm the other side has merged into it, that norm.
    """

    def __init__(
        self,
        reference: RunOutline,
        candidate: RunOutline,
        links: list[NameLink],
        tolerances: Tolerances,
        turn: int = 0,
    ) -> None:
        self.reference, self.candidate, self.tolerances = reference, candidate, tolerances
        self.sides = {"reference": reference, "candidate": candidate}
        self.crashes = {side: run.crash for side, run in self.sides.items() if run.crash}
        self.ends_early = reference.ends_early or candidate.ends_early
        merge_rectifiers(reference, candidate)
        links = expanded(links, reference, candidate)
        self.paths = ModulePaths(reference, candidate, links)
        self.returns: dict[OutlineCall, list[Pair]] = {}
        self._pairs: dict[tuple[Activation, Activation], Pair] = {}
        self._partners: Counter[Activation] = Counter()
        kinds = [[x.kind for x in run.calls] for run in (reference, candidate)]
        shared = min(map(len, kinds)) if self.ends_early else None
        has_onnx = reference.is_onnx or candidate.is_onnx
        self._has_same_modules = not has_onnx and kinds[0][:shared] == kinds[1][:shared]
        calls = self.paths.calls(turn)
        self.counterparts = {x: y[0] for ours, y in calls for x in ours}
        self.counterparts |= {y: x[0] for x, theirs in calls for y in theirs}
        self.folded = self._folded(reference, candidate) | self._folded(candidate, reference)
        self._folded_norms = set(self.folded.values())
        self._converted = ConvertedLayers(reference, candidate, self.folded)

        adapters = {x.reference: x.adapter for x in links}
        self._pair_named_values(links)
        # Of the calls that return one pair of tensors, the first to do so is blamed for it.
        return_order = {call: number for number, call in enumerate(reference.in_return_order())}
        for ours, theirs in sorted(calls, key=lambda x: return_order[x[0][-1]]):
            self._pair_outputs(ours, theirs, adapters)
        self._pair_results(adapters.get(""))
        for ours, theirs in calls:
            self._pair_inputs(ours, theirs)
        self._pair_converted_layers()
        self._pair_operations(calls)
        self.pairs = sorted(self._pairs.values(), key=_step_numbers)
        for pair in self.pairs:
            operands = _shape_source(pair.reference), _shape_source(pair.candidate)
            pair.layout_source = self._pairs.get(operands)

    def output_pairs(self) -> dict[Pair, str]:
        """The pairs that the models return, with their names. The main outputs come last."""
        run, pairs = self.reference, self.returns.get(self.reference.root, ())
        labels = sorted(run.root.outputs, key=lambda label: label not in run.in_objects)
        names = {run.root.outputs[label]: run.output_name(label) for label in labels}
        return {y: name for x, name in names.items() for y in pairs if y.reference is x}

    def has(self, ours: Activation, theirs: Activation) -> bool:
        return (ours, theirs) in self._pairs

    def paired_elsewhere(self, pair: Pair) -> list[Activation]:
        """Its activations that have another partner, unless the same module made both."""
        ours, theirs = pair.reference.producer, pair.candidate.producer
        if ours and theirs and self.counterparts.get(ours.call) is theirs.call:
            return []
        return [x for x in (pair.reference, pair.candidate) if self._partners[x] > 1]

    def _folded(self, run: RunOutline, other: RunOutline) -> dict[Operation, Operation]:
        """The layers of one side whose batch norm the other side has merged into them."""
        norms = {x: norm for x in run.operations if (norm := norm_after(x))}
        if sum(map(is_batch_norm, run.operations)) <= sum(map(is_batch_norm, other.operations)):
            return {}
        if other.ends_early and not other.is_onnx:
            return {}
        calls = {x: self.counterparts.get(norm.call, OutlineCall("")) for x, norm in norms.items()}
        return {x: norms[x] for x in norms if not any(map(is_batch_norm, calls[x].operations))}

    def _add(self, ours: Activation, theirs: Activation, call: OutlineCall) -> Pair | None:
        if ours.stats is None or theirs.stats is None:
            return None
        if (ours, theirs) not in self._pairs:
            self._pairs[ours, theirs] = Pair(ours, theirs, call)
            self._partners.update((ours, theirs))
        return self._pairs[ours, theirs]

    def _pair_named_values(self, links: list[NameLink]) -> None:
        """Links to a node or value of an ONNX file."""
        named = [_returned(run) | named_activations(run) for run in self.sides.values()]
        modules = {"", *(call.path for call in self.counterparts)}
        for link in links:
            ours, theirs = named[0].get(link.reference), named[1].get(link.candidate)
            links_modules = {link.reference, link.candidate} <= modules
            if links_modules or not (ours and ours.producer and theirs):
                continue
            if pair := self._add(ours, theirs, ours.producer.call):
                pair.is_guess, pair.is_boundary, pair.adapter = False, True, link.adapter

    def _pair_outputs(
        self,
        ours: list[OutlineCall],
        theirs: list[OutlineCall],
        adapters: dict[str, Adapter | None],
    ) -> None:
        call, inside = ours[0], {x for call in ours for x in call.operations}
        found = self._matched(self._outputs(ours), self._outputs(theirs), force=True)
        for number, (x, y) in enumerate(found):
            if call.path not in adapters and self._converted.contradicts(x, y):
                continue
            made_here = x.producer in inside or x.producer in self._folded_norms
            # If a child has another partner for it, that pair already covers how it was made.
            is_new = made_here and x not in self._partners
            if pair := self._add(x, y, x.producer.call if x.producer and is_new else call):
                is_stated = number == 0 and call.path in adapters and call.path != ""
                pair.is_boundary = True
                pair.is_guess &= not (self._has_same_modules or is_stated)
                pair.adapter = pair.adapter or (adapters[call.path] if is_stated else None)
                self.returns.setdefault(call, []).append(pair)

    def _pair_results(self, adapter: Adapter | None) -> None:
        ours, runs = self.reference.root, self.sides.values()
        main = [{k: x for k, x in y.root.outputs.items() if k not in y.in_objects} for y in runs]
        found = paired_call_tensors(main[0], main[1], self.tolerances, ordered=True, force=True)
        taken = {x for pair in found for x in pair}
        rest = [{k: x for k, x in y.root.outputs.items() if x not in taken} for y in runs]
        for x, y in (*found, *surely_paired(rest[0], rest[1], self.tolerances)):
            is_new = x.producer is not None and x not in self._partners
            if pair := self._add(x, y, x.producer.call if x.producer and is_new else ours):
                pair.is_guess, pair.is_boundary, pair.is_output = False, True, True
                if x is next(iter(ours.outputs.values())):
                    pair.adapter = adapter or pair.adapter
                self.returns.setdefault(ours, []).append(pair)

    def _pair_inputs(self, ours: list[OutlineCall], theirs: list[OutlineCall]) -> None:
        """What a module's own code does between its children is then not blamed on the next."""
        operations = ours[0].operations, theirs[0].operations
        if not all(operations) and self._folded_norms.issuperset([*operations[0], *operations[1]]):
            return
        mine, others = self._inputs(ours), self._inputs(theirs)
        main = next(iter((others if self.reference.is_onnx else mine).values()), None)
        for x, y in self._matched(mine, others, force=False):
            if (x, y) in self._pairs or not (x.producer or y.producer):
                continue
            if self._converted.contradicts(x, y):
                continue
            if not self._partners.keys().isdisjoint((x, y)) and main not in (x, y):
                continue
            is_new = x not in self._partners
            call = x.producer.call if x.producer and is_new else ours[0].parent or ours[0]
            if pair := self._add(x, y, call):
                pair.is_boundary = True

    def _pair_converted_layers(self) -> None:
        for x, y in self._converted.partners.items():
            both = x.outputs[0], y.outputs[0]
            is_free = both in self._pairs or self._partners.keys().isdisjoint(both)
            if is_free and (pair := self._add(*both, x.call)):
                pair.in_same_code = True

    def _pair_operations(self, calls: list[tuple[list[OutlineCall], list[OutlineCall]]]) -> None:
        groups: dict[OutlineCall, tuple[list[Operation], list[Operation]]] = {}
        keys = {call: ours[0] for ours, theirs in calls for call in (*ours, *theirs) if call.path}
        for side, run in enumerate((self.reference, self.candidate)):
            for operation in run.operations:
                if operation not in self.folded:
                    known = (keys[x] for x in operation.call.with_parents() if x in keys)
                    group = groups.setdefault(next(known, self.reference.root), ([], []))
                    group[side].append(operation)
        everyone = (*self.reference.calls, *self.candidate.calls)
        returned = {x for call in everyone for x in call.outputs.values()}
        for ours, theirs in groups.values():
            if self.ends_early:
                shared = min(len(ours), len(theirs))
                if same_ops(ours[:shared], theirs[:shared]):
                    ours, theirs = ours[:shared], theirs[:shared]
            is_same = same_code(ours, theirs)
            for x, y in aligned(ours, theirs, self.tolerances, self._converted.partners):
                outputs = x.outputs if x.name == y.name else x.outputs[:1]
                in_one_line = self._has_same_modules and x.site == y.site and is_same
                for both in zip(outputs, y.outputs, strict=False):
                    is_free = both in self._pairs or self._partners.keys().isdisjoint(both)
                    is_free &= not self._converted.contradicts(*both)
                    if is_free and (pair := self._add(*both, x.call)):
                        pair.in_same_code |= is_same
                        pair.is_guess &= not in_one_line
                        pair.is_boundary |= not returned.isdisjoint(both)

    def _matched(
        self, ours: dict[str, Activation], theirs: dict[str, Activation], force: bool
    ) -> list[tuple[Activation, Activation]]:
        """A scope of a file has no order of results, so the module's tensors do the choosing."""
        ordered = self.reference.is_onnx == self.candidate.is_onnx
        if ordered or self.candidate.is_onnx:
            return paired_call_tensors(ours, theirs, self.tolerances, ordered, force)
        return [(x, y) for y, x in paired_call_tensors(theirs, ours, self.tolerances, False, force)]

    def _outputs(self, calls: Sequence[OutlineCall]) -> dict[str, Activation]:
        labelled = [item for call in calls for item in call.outputs.items()]
        if any(x.name for _, x in labelled):
            labelled.reverse()  # of what leaves a scope, the last is most likely its result
        return {
            label: self.folded[x.producer].outputs[0] if x.producer in self.folded else x
            for label, x in labelled
            if x.stats is not None
        }

    def _inputs(self, calls: Sequence[OutlineCall]) -> dict[str, Activation]:
        return {
            label: x.producer.inputs[0] if x.producer in self.folded and x.producer.inputs else x
            for call in calls
            for label, x in call.inputs.items()
            if x.stats is not None
        }


def _shape_source(activation: Activation) -> Activation:
    """The operand whose shape it has, if an op without weights computed it; else itself."""
    producer = activation.producer
    if producer is None or producer.weights or not computes(producer):
        return activation
    return next((x for x in producer.inputs if x.shape == activation.shape), activation)


def _step_numbers(pair: Pair) -> tuple[int, int]:
    return pair.reference.step, pair.candidate.step


def _returned(run: RunOutline) -> dict[str, Activation]:
    return {x.path: next(iter(x.outputs.values())) for x in reversed(run.calls) if x.outputs}
