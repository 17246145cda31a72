"""Without `trust=True` no file runs code, and ordinary exported programs still load.

Each rigged file's only effect is a marker in the test's own folder.
"""

import collections
import dataclasses
import io
import json
import os
import pickle
import shutil
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import tensorscope as ts
from tensorscope.loading.input_files import with_files_read
from tensorscope.loading.pt2_safety import expressions, names
from tensorscope.loading.pt2_safety.operators import check_call
from tensorscope.loading.pt2_safety.rules import NotAllowedError
from tensorscope.loading.sources import load_untrusted
from tests.zoo import same

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
MARK = "open('marker', 'w').close()"
UNQUOTED_MARK = "open(chr(109) + chr(97) + chr(114) + chr(107) + chr(101) + chr(114), chr(119))"


@pytest.fixture(autouse=True)
def marker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "marking.py").write_text(f"{MARK}\nfactory = list\n")
    yield tmp_path / "marker"
    sys.modules.pop("marking", None)


class WritesOnLoad(nn.Module):
    def forward(self, x: torch.Tensor):
        return x

    @torch.jit.export
    def __getstate__(self):
        return (torch.ones(1), self.training)

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.training = state[1]
        torch.save(state[0], "marker")


@pytest.fixture
def script(marker):
    torch.jit.save(torch.jit.script(WritesOnLoad()), "script.pt")
    return "script.pt"


@pytest.mark.parametrize("name", ["model.pt", "model.pt2", "model.onnx", "model"])
def test_torchscript_needs_trust_under_any_name(script, name, marker):
    shutil.copy(script, name)
    for way_in in (ts.load, lambda x: ts.trace(x, X), lambda x: ts.compare(torch.relu, x, X)):
        with pytest.raises(ts.LoadError, match=r"is TorchScript.*trust=True"):
            way_in(name)
    assert not marker.exists()
    ts.load(name, trust=True)
    assert marker.exists()


def test_where_there_is_no_trust_option_the_refusal_gives_the_call(script):
    with pytest.raises(ts.LoadError, match=r"scope that ts.load\('script.pt', trust=True\)"):
        load_untrusted(script)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_torchscript_is_no_input_file(script, name, marker):
    shutil.copy(script, name)
    with pytest.raises(ts.LoadError, match="file of numbers"):
        with_files_read([name], {})
    assert not marker.exists()


def test_torchscript_is_no_hugging_face_checkpoint(script, marker):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1).save_pretrained("folder")
    shutil.copy(script, "folder/pytorch_model.bin")
    with pytest.raises(ts.LoadError, match="could not be loaded"):
        ts.load("hf:./folder")
    assert not marker.exists()


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.constant = body, torch.ones(4)
        self.named = nn.ModuleDict({"a-b c": nn.Linear(4, 4)})
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU("tanh")])

    def forward(self, x, **options):
        return self.body(self, x, **options)


def layers(m, x):
    for layer in m.layers[:3]:
        x = layer(x)
    return m.layers[0](m.named["a-b c"](x)) + m.constant


def modes(m, x):
    with torch.no_grad():
        y = x * 2
    with torch.autocast("cpu"):
        return m.layers[0](y)


def sizes(m, x):
    assert x.shape[0] % 2 == 0
    assert x.shape[0] * 1.5 > 4
    return x.view(-1, 8)[: x.shape[0] // 3], F.interpolate(x.T[None], scale_factor=1.5)


def data_dependent(m, x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return x.nonzero(), torch.zeros(count), x * (x.sum().item() * 2.5)


def loop(m, x):
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), (torch.tensor(0), x))


def options(m, x):
    y = F.pad(torch.einsum("ij,kj->ik", x, x)[None], (1, 1), mode="reflect")
    return y.div(2, rounding_mode="floor").masked_fill(y > 0, -torch.inf), x.max(0)[1], x * 1j


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


torch.export.register_dataclass(Output, serialized_type_name="tests.loading.Output")

ORDINARY = {
    "layers": layers,
    "modes": modes,
    "sizes": sizes,
    "data dependent": data_dependent,
    "cond": lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "loop": loop,
    "options": options,
    "dict": lambda m, x: {"it's": x + 1, 2: [x * 2, None]},
    "dataclass": lambda m, x: Output(x + 1),
}


def flat(output):
    return torch.utils._pytree.tree_flatten(output)


@pytest.mark.parametrize(
    ("name", "how"),
    [(x, "plain") for x in ORDINARY] + [("layers", "strict"), ("layers", "decomposed")],
)
def test_ordinary_programs_need_no_trust(name, how):
    model = Net(ORDINARY[name]).eval()
    program = export(model, (X,), dynamic_shapes={"x": {0: Dim.AUTO}}, strict=how == "strict")
    torch.export.save(program.run_decompositions() if how == "decomposed" else program, "a.pt2")
    x = torch.randn(12, 4)
    (found, layout), (expected, own_layout) = flat(ts.trace("a.pt2", x).output), flat(model(x))
    torch.testing.assert_close(found, expected)
    assert layout == own_layout


def test_keywords_and_extra_files_need_no_trust():
    model = Net(lambda m, x, mode, batch: x + batch["a.b"])
    keywords = {"mode": "the fast one", "batch": {"a.b": X + 1}}
    torch.export.save(export(model, (X,), keywords), "a.pt2", extra_files={"notes.txt": "hello"})
    same(ts.trace("a.pt2", X, **keywords).output, model(X, **keywords))


def test_a_transformers_model_needs_no_trust():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, use_cache=False)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.arange(14).view(2, 7)
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    torch.export.save(export(model, (ids[:, :5].clone(),), dynamic_shapes=shapes), "a.pt2")
    same(ts.trace("a.pt2", ids).output.logits, model(ids).logits)


class MarksOnUnpickling:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def saved(contents):
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    return buffer.getvalue()


class Archive:
    """A program's members, with those in JSON parsed, to be changed and written again."""

    def __init__(self, original):
        with zipfile.ZipFile(io.BytesIO(original)) as old:
            self.members = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
        for name in [x for x in self.members if x.endswith(".json")]:
            self.members[name] = json.loads(self.members[name])
        self.program = self.members["models/model.json"]
        self.module = self.program["graph_module"]
        self.graph, self.call = self.module["graph"], self.module["module_call_graph"][0]
        self.weights = self.members["data/weights/model_weights_config.json"]["config"]
        self.constants = self.members["data/constants/model_constants_config.json"]["config"]

    def replace(self, old, new):
        """Everywhere in the JSON members."""
        for name in [x for x in self.members if x.endswith(".json")]:
            text = json.dumps(self.members[name])
            self.members[name] = json.loads(text.replace(old, json.dumps(new)[1:-1]))

    def call_first(self, target, **arguments):
        inputs = [{"name": name, "arg": arg, "kind": 1} for name, arg in arguments.items()]
        node = {"target": target, "inputs": inputs, "outputs": [{"as_none": True}], "metadata": {}}
        self.graph["nodes"].insert(0, node | {"name": "first"})

    def returns(self, kind, context):
        leaf = {"type": None, "context": None, "children_spec": []}
        spec = {"type": kind, "context": context, "children_spec": [leaf]}
        self.call["signature"]["out_spec"] = json.dumps([1, spec])

    def write(self, path):
        with zipfile.ZipFile(path, "w") as new:
            for name, x in self.members.items():
                new.writestr(f"archive/{name}", x if isinstance(x, bytes) else json.dumps(x))
        return path


@pytest.fixture(scope="module")
def original():
    class Moded(Net):
        def forward(self, x, mode):
            return layers(self, x)

    model, buffer = Moded(None).eval(), io.BytesIO()
    shapes = {"x": {0: Dim.AUTO}, "mode": None}
    torch.export.save(export(model, (X,), {"mode": "fast"}, dynamic_shapes=shapes), buffer)
    return buffer.getvalue()


@pytest.fixture
def archive(original):
    return Archive(original)


def test_a_rewritten_archive_loads_if_nothing_was_changed(archive):
    archive.program["a_later_field"] = []
    assert ts.trace(archive.write("a.pt2"), X, mode="fast").error is None


def pickled_inputs(a):
    a.members["data/sample_inputs/model.pt"] = saved(((MarksOnUnpickling(),), {}))


def scripted_inputs(a):
    a.members["data/sample_inputs/model.pt"] = torch.jit.script(WritesOnLoad()).save_to_buffer()


def pickled_weight(a):
    weight = next(iter(a.weights.values()))
    weight["use_pickle"] = True
    a.members[f"data/weights/{weight['path_name']}"] = saved(MarksOnUnpickling())


def old_weights(a):
    a.members["data/weights/model.pt"] = saved({"w": MarksOnUnpickling()})


def opaque_constant(a):
    a.constants["constant"]["path_name"] = "opaque_obj_0"
    a.members["data/constants/opaque_obj_0"] = pickle.dumps(MarksOnUnpickling()).ljust(256, b".")


def second_model(a):
    for name, contents in list(a.members.items()):
        a.members[name.replace("/model", "/other")] = contents
    a.members["data/sample_inputs/other.pt"] = saved(((MarksOnUnpickling(),), {}))


def input_key(a):
    key = f'" + str({UNQUOTED_MARK}) + "'
    a.members["data/sample_inputs/model.pt"] = saved((({key: X},), {"mode": "fast"}))


def factory(a):
    context = {"default_factory_module": "marking", "default_factory_name": "factory"}
    a.returns("collections.defaultdict", context | {"dict_context": ["a"]})


ENUM = json.dumps([{"__enum__": True, "fqn": "marking:factory", "name": "a"}])
DEFAULT = f"x, y={MARK}, *z"

RIGGED = {
    "pickled inputs": pickled_inputs,
    "TorchScript as inputs": scripted_inputs,
    "pickled weight": pickled_weight,
    "weights in the old format": old_weights,
    "opaque constant": opaque_constant,
    "second model": second_model,
    "size": lambda a: a.replace("Symbol(", f"{MARK} or Symbol("),
    "string in a size": lambda a: a.replace("Symbol(", f"Max({MARK + ' or 1'!r}, 2) * Symbol("),
    "guard": lambda a: a.program["guards_code"].append(f"{MARK} is None"),
    "key of a sample input": input_key,
    "string input": lambda a: a.replace("fast", f"fast' or {MARK} or '"),
    "default factory": factory,
    "enum key": lambda a: a.returns("builtins.dict", ENUM),
    "argument name": lambda a: a.call["signature"].update(forward_arg_names=[DEFAULT, "mode"]),
    "weight name": lambda a: a.replace("a-b c", f'a-b c" if {UNQUOTED_MARK} else "'),
    "op that saves": lambda a: a.call_first(
        "torch.ops.aten.save.default",
        item={"as_tensor": {"name": "x"}},
        filename={"as_string": "marker"},
    ),
    "op that maps a file": lambda a: a.call_first(
        "torch.ops.aten.from_file.default",
        filename={"as_string": "marker"},
        shared={"as_bool": True},
        size={"as_int": 1},
    ),
    "function as an argument": lambda a: a.call_first(
        "torch.ops.higher_order.wrap_with_set_grad_enabled",
        enabled={"as_bool": True},
        function={"as_operator": "torch.os.mkdir"},
        path={"as_string": "marker"},
    ),
}


@pytest.mark.parametrize("rig", RIGGED.values(), ids=RIGGED)
def test_code_in_a_program_is_refused(rig, archive, marker):
    rig(archive)
    with pytest.raises(ts.LoadError, match=r"might run code or reach files.*trust=True"):
        ts.load(archive.write("a.pt2"))
    assert not marker.exists()


def test_with_trust_the_file_is_not_checked(archive, marker):
    pickled_inputs(archive)
    ts.load(archive.write("a.pt2"), trust=True)
    assert marker.exists()


def first_node(a):
    return a.graph["nodes"][0]


def shadowed_keys(a):
    inputs = collections.OrderedDict(a=X)
    inputs.extra = set
    a.members["data/sample_inputs/model.pt"] = saved(((inputs,), {}))


def keyword(a):
    signature = a.call["signature"]
    signature["in_spec"] = signature["in_spec"].replace("mode", "mode=1")


UNKNOWN = {
    "the field 'hooks'": lambda a: a.program.update(hooks=["x"]),
    "the field 'code'": lambda a: first_node(a)["metadata"].update(code="x"),
    "the member 'data/other'": lambda a: a.members.update({"data/other": b"x"}),
    "the member 'MODELS/model.json'": lambda a: a.members.update({"MODELS/model.json": a.program}),
    "the name 'a;b'": lambda a: first_node(a).update(name="a;b"),
    "the name 'layers.__class__": lambda a: a.replace("layers.0", "layers.__class__"),
    "the keyword 'mode=1'": keyword,
    "the unexpected value '1'": lambda a: a.call_first("_operator.neg", a={"as_int": "1"}),
    "the kind 'as_custom_obj'": lambda a: a.call_first("x", a={"as_custom_obj": {"name": "a"}}),
    "the subgraph 'to_folder'": lambda a: a.call_first("x", a={"as_graph": {"name": "to_folder"}}),
    "the container 'mine.Output'": lambda a: a.returns("mine.Output", "null"),
    "the module stack": lambda a: first_node(a)["metadata"].update(nn_module_stack="k,graph,T"),
    "the source stack": lambda a: first_node(a)["metadata"].update(source_fn_stack="a,torch.os.x"),
    "with the attributes": shadowed_keys,
}


@pytest.mark.parametrize("words", UNKNOWN)
def test_the_refusal_names_what_is_not_recognised(words, archive):
    UNKNOWN[words](archive)
    with pytest.raises(ts.LoadError, match=rf"{words}.*trust=True"):
        ts.load(archive.write("a.pt2"))


@pytest.mark.parametrize("first", [True, False])
def test_of_two_members_with_one_name_the_checked_one_is_the_loaded_one(first, archive, marker):
    name = "data/sample_inputs/model.pt"
    versions = [archive.members.pop(name), saved(((MarksOnUnpickling(),), {}))]
    with zipfile.ZipFile(archive.write("a.pt2"), "a") as file:
        for contents in reversed(versions) if first else versions:
            file.writestr(f"archive/{name}", contents)
    if torch._C.PyTorchFileReader("a.pt2").get_record(name) == versions[0]:
        ts.load("a.pt2")
    else:
        with pytest.raises(ts.LoadError, match="trust=True"):
            ts.load("a.pt2")
    assert not marker.exists()


def test_the_old_format_needs_trust(archive, marker):
    with zipfile.ZipFile("a.pt2", "w") as file:
        file.writestr("version", "{major}.{minor}".format(**archive.program["schema_version"]))
        file.writestr("serialized_exported_program.json", json.dumps(archive.program))
        for name in ("state_dict", "constants", "example_inputs"):
            file.writestr(f"serialized_{name}.pt", saved({"a": MarksOnUnpickling()}))
    with pytest.raises(ts.LoadError, match=r"torch 2\.7.*trust=True"):
        ts.load("a.pt2")
    assert not marker.exists()


@torch.library.custom_op("tensorscope_tests::trusted_only", mutates_args=[])
def trusted_only(x: torch.Tensor) -> torch.Tensor:
    return x + 1


GRAPH, TENSOR = {"as_graph": {}}, {"as_tensor": {}}


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        ("torch.ops.tensorscope_tests.trusted_only.default", [TENSOR]),
        ("torch.ops.aten._print.default", []),
        ("torch.ops.aten.warn.default", []),
        ("torch.ops.aten.add.op", []),
        ("torch.ops.aten.absent.default", []),
        ("torch.ops.aten.add.Tensor", [GRAPH]),
        ("torch.ops.higher_order.print", []),
        ("torch.ops.higher_order.cond", [TENSOR, TENSOR, GRAPH]),
        ("torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch", []),
        ("torch.save", []),
        ("_operator.call", [TENSOR]),
        ("_operator.add", [{"as_string": "a"}]),
    ],
)
def test_calls_that_are_not_allowed(target, arguments):
    with pytest.raises(NotAllowedError, match="a call to"):
        check_call(target, [{"name": "", "arg": x} for x in arguments])


@pytest.mark.parametrize(
    ("is_allowed", "allowed", "refused"),
    [
        (
            expressions.is_symbolic_size,
            ["Mul(Float('-1.5e-7', precision=53), Symbol('zuf0'))", "Min(-int_oo, Integer(-1))"],
            ["Max('1')", "Symbol('a b')", "Symbol('s0', cls=print)", "Integer(1).n()", "S(1)", "("],
        ),
        (
            expressions.is_guard,
            ["max(1, L['a'].b.size()[0] // 2) != math.trunc(1.5) or L['c'][0] == -math.inf"],
            ["torch.save(1)", "L['a'].numpy()", "L.__class__", "1 # a", "L['\"']", "min(key=1)"],
        ),
        (
            names.is_attribute_path,
            ["", "h.0.attn@1", "blocks.a-b c.weight", "größe", "G['__import_a'].b"],
            ['a"', "a\n", "a.__init__", "graph_module.a", "to_folder@1", "\uff54o_folder"],
        ),
    ],
)
def test_text_that_torch_evaluates(is_allowed, allowed, refused):
    assert [text for text in allowed + refused if is_allowed(text)] == allowed
