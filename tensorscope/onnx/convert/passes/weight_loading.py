"""Ends `Model.__init__` with the lines that tie the weights and load them."""

from tensorscope.onnx.convert.conversion import WEIGHTS_FILE, Conversion


def add_weight_loading(conversion: Conversion) -> None:
    root, init = conversion.root, conversion.classes[-1].init
    members = root.all_tensors()
    for member in members:
        if member.tied_to:
            init.append(f"{member.expression_in(root)} = {member.tied_to.expression_in(root)}")
    if any(member.is_saved for member in members):
        # What a registered operator builds as a field has its own state.
        has_fields = any(member.kind == "field" and member.source for member in members)
        options = ", strict=False" * has_fields
        init.append(f"load_model(self, Path(__file__).with_name({WEIGHTS_FILE!r}){options})")
    init.append("self.eval()")
