"""A compiled model behaves as the eager one does, in all that PyTorch promises beyond values."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from cobia.compiler import tracer
from cobia.core import dispatch
from tests.torch.tools import (
    assert_close,
    assert_matches_eager,
    assert_same_results,
    assert_same_state,
    perturbed,
    programs_run,
    pull_back,
    steps,
    strict,
)


def perceptron(device, *middle):
    return perturbed(nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))).to(device)


def convolutions(device):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)
    return perturbed(nn.Sequential(*layers)).to(device)


@pytest.fixture
def traces(monkeypatch):
    log, trace = [], tracer.trace
    monkeypatch.setattr(tracer, "trace", lambda *args: (log.append(None), trace(*args))[1])
    return log


# Layouts and aliases


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_outputs_have_eager_strides(device, batch, layout):
    model, x = convolutions(device), torch.randn(batch, 3, 8, 8, device=device).to(memory_format=layout)

    def function(x):
        y = model(x)
        views = y.permute(0, 2, 1, 3), y[:, 1:, ::2], y[0].sum(0).expand(3, -1, -1)
        return y, *views, y.mT.contiguous(), y.mT.clone()

    assert [y.stride() for y in strict(function)(x)] == [y.stride() for y in function(x)]
    assert_same_results(strict(function)(x), function(x))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_outputs_share_memory_as_eager_ones_do(device, requires_grad):
    def function(x):
        y = x + 1
        return x, x[1:], x.clone(), y, y.view(-1)[2:], y.clone(), y * 1, x + 1, y.to(y.dtype, copy=True)

    def sharing(function):
        x = torch.randn(5, 4, device=device, requires_grad=requires_grad)[1:]
        memory = [each.untyped_storage().data_ptr() for each in (x, *function(x))]
        return [memory.index(each) for each in memory], [y.storage_offset() for y in function(x)]

    assert sharing(strict(function)) == sharing(function)


def test_an_output_can_be_written_into(device):
    def function(x):
        return (x * 2).mT[1:], (x + 1).view(-1)

    x = torch.randn(3, 4, device=device, requires_grad=True)
    sum(y.mul_(3).sum() for y in strict(function)(x)).backward()
    assert x.grad.tolist() == [[3, 9, 9, 9]] * 3


def test_a_write_into_a_saved_output_is_noticed(device):
    q = torch.randn(1, 8, 2, 8, device=device, requires_grad=True).transpose(1, 2)
    y = strict(lambda q: functional.scaled_dot_product_attention(q, q, q))(q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()


def test_a_copy_of_a_saved_value_can_be_written_into(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    strict(lambda x: x.softmax(1).clone())(x).mul_(x.detach()).sum().backward()
    assert_close(x.grad, *torch.autograd.grad((x.softmax(1) * x.detach()).sum(), x))


def test_results_outlast_later_calls(device):
    function = strict(lambda x: (x + 1, (x + 1).sum()))
    results = [function(torch.full((8,), float(step), device=device)) for step in range(12)]
    assert [(y[0].item(), total.item()) for y, total in results] == [(n, 8 * n) for n in range(1, 13)]


def test_inputs_at_any_offset(device):
    function, memory = strict(lambda x: x.softmax(0) * x), torch.randn(80, device=device)
    for start in (0, 1, 2, 4, 0):
        assert_close(function(x := memory[start : start + 64]), x.softmax(0) * x)


# Writes


def test_inputs_are_written_in_place(device):
    def function(a, b, cache, rows):
        before = a.clone()
        a.copy_(b)
        b.copy_(before)
        cache[:, 1] += a
        cache.index_copy_(0, rows, cache[:1] * 2)
        return before, a[1:]

    operands = *torch.randn(2, 3, device=device).clone(), torch.randn(3, 2, device=device)
    assert_matches_eager(function, *(x.clone() for x in operands), torch.tensor([2], device=device))


def test_inputs_that_overlap(device):
    def function(a, b):
        a.mul_(2)
        return a + b

    def run(function):
        memory = torch.arange(6.0, device=device)
        return function(memory[:4], memory[2:]).tolist(), memory.tolist()

    assert run(torch.compile(function, backend="cobia")) == run(function)


WRITES = {
    "index_copy_": lambda cache, position, row: cache.index_copy_(0, position, row),
    "index_put_": lambda cache, position, row: cache.index_put_((position,), row),
    "slice": lambda cache, position, row: cache[2:3].copy_(row.exp()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_cache_is_not_copied(device, write):
    def function(cache, *others):
        write(cache, *others)
        return cache.sum(0)

    def keeps_both(cache, *others):
        before = cache[1:].clone()
        write(cache, *others)
        return before * cache[1:], cache.clone()

    cache, row = torch.randn(9, 4, device=device), torch.randn(1, 4, device=device)
    operands = cache, torch.tensor([2], device=device), row
    update, _ = steps(function, *operands)
    assert update.startswith("ScatterInPlace") or update.endswith("-> float32[1, 4]")
    for each in (function, keeps_both):
        assert_matches_eager(each, cache.normal_(), *operands[1:])


def test_a_write_into_a_tensor_that_has_a_gradient(device):
    def function(x):
        y = x * 1
        strict_part(y)
        return y

    x = torch.randn(4, device=device, requires_grad=True)
    strict_part = strict(lambda y: y.sin_().mul_(3))
    assert_close(*torch.autograd.grad(function(x).sum(), x), (3 * x.cos()).detach())


@pytest.mark.parametrize("read", [torch.clone, torch.exp, lambda state: state[1:].sum() * state])
def test_a_gradient_sees_a_buffer_as_it_was_before_a_write(device, read):
    def function(x, state):
        y = x * read(state)
        state.add_(1)
        return y

    assert_matches_eager(
        function, torch.randn(3, device=device, requires_grad=True), torch.randn(3, device=device)
    )


# Training


def train(model, function, batches, accumulate=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, x in enumerate(batches, 1):
        function(x).square().mean().backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return list(model.state_dict().values())


@pytest.mark.parametrize("accumulate", [1, 3])
def test_optimizer_steps_are_seen(device, accumulate, traces):
    model, batches = convolutions(device), torch.randn(9, 2, 3, 8, 8, device=device).clone().unbind()
    eager = copy.deepcopy(model)
    found = train(model, strict(model, freeze=True), batches, accumulate)  # Training is never frozen.
    assert_same_results(found, train(eager, eager, batches, accumulate), 1e-3)
    assert len(traces) == 2


def test_forward_passes_before_a_backward_one(device):
    model, batches = convolutions(device), torch.randn(3, 2, 3, 8, 8, device=device)
    eager, compiled = copy.deepcopy(model), strict(model)
    for function in (eager, compiled):
        for _ in range(2):
            first, second, third = (function(x).square().sum() for x in batches)
            second.backward()
            function(batches[0] * 2)
            (first * third).backward()
    assert_same_state(model, eager)


def test_a_graph_can_be_retained_at_any_time(device):
    model, x = perceptron(device, nn.LayerNorm(8)), torch.randn(5, 4, device=device)
    eager, compiled = copy.deepcopy(model), strict(model)
    for function in (eager, compiled):
        function(x).sum().backward()
        loss = function(x).square().sum()
        loss.backward(retain_graph=True)
        function(x * 2)
        loss.backward()
    assert_same_state(model, eager)


def test_tied_weights(device):
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9)).to(device)
    model[2].weight = model[0].weight
    assert_matches_eager(perturbed(model), torch.tensor([[1, 8, 1]], device=device))


def test_gradients_have_memory_of_their_own(device):
    a, b = (torch.randn(4, device=device, requires_grad=True) for _ in range(2))
    strict(lambda a, b: (a + b).sin().sum())(a, b).backward()
    a.grad.zero_()
    assert_close(b.grad, (a + b).cos().detach())


def test_a_cotangent_that_has_no_memory(device):
    compiled, x = strict(lambda x: x.sin() * 2), torch.randn(4, device=device, requires_grad=True)
    compiled(x).sum().backward()
    compiled(x).sgn().sum().backward()
    assert_close(x.grad, x.detach().cos() * 2)


def test_hooks_on_saved_tensors(device):
    model, x = convolutions(device), torch.randn(2, 3, 8, 8, device=device)
    eager, compiled = copy.deepcopy(model), strict(model)
    for function in (eager, compiled):
        pull_back(function(x))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.cpu().contiguous(), lambda x: x.to(device)):
            y = function(x)
        function(x * 2)
        pull_back(y)
    assert_same_state(model, eager)


def test_a_custom_autograd_function(device):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    x = torch.randn(6, device=device, requires_grad=True)
    assert_matches_eager(lambda x: StraightThrough.apply(x * 4) * x.detach(), x)


@pytest.mark.parametrize("where", ["inside", "outside", "outside and reentrant"])
def test_a_checkpoint_repeats_its_dropout(device, where):
    def block(x):
        return functional.dropout(x.sin(), 0.5) * x + torch.rand_like(x) * x

    def by_checkpoint(x):
        return checkpoint(block if where == "inside" else compiled, x, use_reentrant="reentrant" in where)

    compiled, results = strict(block), []
    for function in (compiled, strict(by_checkpoint) if where == "inside" else by_checkpoint):
        torch.manual_seed(3)
        x = torch.linspace(1, 2, 64, device=device, requires_grad=True)
        (y := function(x)).sum().backward()
        results.append((y, x.grad))
    assert_same_results(*results)


def test_a_checkpoint_inside_saves_less(device):
    model, x = (
        perceptron(device, nn.GELU(), nn.Linear(8, 8), nn.LayerNorm(8)),
        torch.randn(64, 4, device=device),
    )

    def saved_bytes(function):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
            strict(function)(x)
        return sum(sizes)

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    assert saved_bytes(Checkpointed(model)) < saved_bytes(model) / 3
    assert_matches_eager(Checkpointed(model), x)


# Modes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(device, mode):
    with mode():
        model = convolutions(device).append(nn.Upsample(scale_factor=2)).append(nn.RMSNorm(8, device=device))
        x = torch.randn(2, 3, 8, 8, device=device)
        assert assert_matches_eager(model, x) == ["inference"]
        assert assert_matches_eager(model.eval(), x, compile=lambda m: strict(m, freeze=True)) == [
            "inference"
        ]
        assert not strict(model)(x).requires_grad


def test_autocast(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    model, x = (
        perturbed(nn.Sequential(layer, nn.Linear(16, 4))).to(device),
        torch.randn(2, 8, 16, device=device),
    )
    model[0].activation = functional.gelu  # At ReLU's kink, a rounding would change a whole gradient.
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(model, x, tolerance=4e-2)
        ops = steps(model, x)
    products = [op for op in ops if op.startswith(("Matmul", "Attention"))]
    assert products and all("(bfloat16" in op for op in products)


def test_pytorch_s_rules_for_integers(device):
    x = torch.tensor([1, 200, 255], dtype=torch.uint8, device=device)
    torch.set_default_dtype(torch.float64)
    try:
        assert_matches_eager(lambda x: (x / 3, x.sqrt(), x < -1), x, tolerance=1e-14)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_break_in_the_graph(device):
    class Branching(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return self[2](y.tanh() if y.sum() > 0 else y.sin())

    model, x = Branching(*perceptron(device)), torch.randn(5, 4, device=device)
    kinds = assert_matches_eager(model, x, compile=lambda model: strict(model, fullgraph=False))
    assert kinds == ["forward", "forward", "backward", "backward"]


def test_the_seed_repeats_random_numbers(device):
    def function(x):
        attended = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return functional.dropout(x, 0.25), functional.dropout(x, 0.25), torch.randn_like(x), attended

    compiled, x = strict(function), torch.ones(1, 1, 64, 64, device=device)
    runs = []
    for seed in (1, None, 1, 2):
        seed and torch.manual_seed(seed)
        runs.append(torch.stack(compiled(x)))
    assert [[torch.equal(a, b) for a, b in zip(run, runs[0], strict=True)] for run in runs[1:]] == [
        [False] * 4, [True] * 4, [False] * 4,
    ]  # fmt: skip
    first, second, normal, attended = runs[0]
    assert first.unique().tolist() == pytest.approx([0, 4 / 3]) and not torch.equal(first, second)
    moments = [first.mean(), normal.mean(), normal.std(), attended.mean()]
    assert [each.item() for each in moments] == pytest.approx([1, 0, 1, 1], abs=0.06)


def test_gradients_see_the_forward_pass_s_dropout(device):
    def function(x, v):
        return functional.dropout(x, 0.5), functional.scaled_dot_product_attention(x, x, v, dropout_p=0.5)

    x, v = (
        torch.ones(1, 8, 8, device=device, requires_grad=True),
        torch.eye(8, device=device, requires_grad=True),
    )
    dropped, weights = strict(function)(x, v)
    strict(function)(x, v)
    dx, dv = torch.autograd.grad([dropped, weights], [x, v], [torch.ones_like(x), torch.zeros_like(x)], True)
    assert_close(dx, dropped.detach())
    (dv,) = torch.autograd.grad(weights, v, torch.eye(8, device=device)[None])
    assert_close(dv, weights[0].T.detach())


def test_settings_for_tf32_and_determinism_reach_each_op(device, monkeypatch):
    seen, plans_for = {}, dispatch.plans_for

    def note(problems):
        seen.update({each.op.name[:4]: (each.options.tf32, each.options.deterministic) for each in problems})
        return plans_for(problems)

    monkeypatch.setattr(dispatch, "plans_for", note)
    compiled = strict(lambda x, w: functional.conv1d(x, w).softmax(1) @ w[0].T)
    operands = torch.randn(2, 4, 5, device=device), torch.randn(4, 4, 3, device=device)
    for convolutions, products, deterministic in (
        (True, False, False),
        (False, True, False),
        (False, False, True),
    ):
        torch.set_float32_matmul_precision("high" if products else "highest")
        torch.use_deterministic_algorithms(deterministic)
        try:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=convolutions):
                compiled(*operands)
        finally:
            torch.set_float32_matmul_precision("highest")
            torch.use_deterministic_algorithms(False)
        assert (seen["Conv"], seen["Matm"]) == ((convolutions, deterministic), (products, deterministic))


def test_threads_share_a_model(device):
    compiled, results = strict(model := perceptron(device)), {}
    batches = torch.randn(4, 5, 4, device=device).clone()

    def work(at):
        for _ in range(20):
            results[at] = torch.autograd.grad(compiled(batches[at]).square().sum(), model[0].weight)

    work(0)
    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    expected = [torch.autograd.grad(model(x).square().sum(), model[0].weight) for x in batches]
    assert_same_results([results[at] for at in range(4)], expected)


# Weights


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_new_weights_are_seen(device, freeze):
    model, x = convolutions(device).eval(), torch.randn(2, 3, 8, 8, device=device)
    compiled = strict(model, freeze=freeze)
    changes = (
        lambda: None,
        lambda: model[1].running_mean.add_(1),
        lambda: setattr(model[3].weight, "data", model[3].weight * 2),
        lambda: model.load_state_dict(convolutions(device).state_dict()),
        lambda: model.load_state_dict(convolutions(device).state_dict(), assign=True),
    )
    for change in changes:
        change()
        assert_close(compiled(x), model(x))


@pytest.mark.parametrize("fused", [False, True])
def test_a_frozen_model_follows_its_training(device, fused):
    model, x = convolutions(device), torch.randn(2, 3, 8, 8, device=device)
    compiled, optimizer = strict(model, freeze=True), torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
    for _ in range(2):
        with torch.no_grad():
            assert_close(compiled.eval()(x), model(x))
        model.train()(x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_state_is_not_frozen(device, mode, traces):
    class Stateful(nn.Linear):
        def forward(self, x):
            self.state = super().forward(self.state * 0.5 + x + self.cache)
            return self.state

    with mode():
        model, x = Stateful(4, 4, device=device), torch.randn(4, device=device)
        for name in ("state", "cache"):
            model.register_buffer(name, torch.zeros(4, device=device))
        eager, compiled, fill = copy.deepcopy(model), strict(model, freeze=True), strict(lambda x: x.add_(1))
        for _ in range(6):
            assert_close(compiled(x), eager(x))
            fill(model.cache), eager.cache.add_(1)
    assert len(traces) <= 3


@torch.no_grad()
def test_freezing_folds_a_norm_into_the_weights(device):
    model, x = convolutions(device).eval(), torch.randn(2, 3, 8, 8, device=device)
    live, frozen = (steps(strict(model, freeze=freeze), x)[0].partition("(")[0] for freeze in (False, True))
    assert "rsqrt" in live and frozen == "Conv[add, relu]"


@torch.no_grad()
def test_frozen_modules_share_a_graph_but_not_their_weights(device):
    x, call = torch.randn(2, 3, 8, 8, device=device), strict(lambda model, x: model(x), freeze=True)
    models = [convolutions(device).eval() for _ in range(3)]
    for model in models * 2:
        assert_close(call(model, x), model(x))
    memory = weakref.ref(models[1][3].bias.untyped_storage())
    del models[1]
    gc.collect()
    assert memory() is None


# Sizes


@pytest.mark.parametrize("dynamic", [True, None])
def test_symbolic_sizes(device, dynamic, traces):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.front, self.attention = convolutions(device), nn.MultiheadAttention(4, 2, device=device)
            self.norm, self.scale = nn.RMSNorm(4, device=device), 0.5

        def forward(self, x):
            image = functional.interpolate(self.front(x), scale_factor=2, mode="bilinear")
            tokens = self.norm(functional.max_pool2d(image, 2).flatten(2).permute(2, 0, 1))
            positions = torch.arange(len(tokens), device=device)[:, None, None] / len(tokens)
            attended = self.attention(tokens + positions, tokens, tokens, need_weights=False)[0]
            return attended.transpose(0, 1)[:, 1:] * self.scale, image.mT, x.shape[2] * 2

    model, graphs = perturbed(Model()), torch._dynamo.utils.counters["stats"]
    eager, compiled, before = copy.deepcopy(model), strict(model, dynamic), graphs["unique_graphs"]
    for batch, height in [(2, 7), (5, 8), (6, 9), (2, 10), (6, 9), (2, 10)]:
        x = torch.randn(batch, 3, height, 11, device=device)
        (found, kinds), expected = programs_run(lambda x=x: compiled(x)), eager(x)
        assert_same_results(found, expected)
        assert (found[2], kinds) == (expected[2], ["forward"])
        pull_back(found), pull_back(expected)
    assert_same_state(model, eager)
    on_the_host = bool(dynamic) and device == "cuda"  # `scale` is then a CPU tensor, to be cast there.
    assert (graphs["unique_graphs"] - before, len(traces)) == (1 if dynamic else 2, 8 + on_the_host)


def test_a_float_that_changes_traces_nothing(device, traces):
    compiled, x = strict(lambda x, rate: x * rate + 1, dynamic=True), torch.ones(3, device=device)
    assert [compiled(x, rate)[0].item() for rate in (0.5, 0.25, 2.0, 3.0)] == [1.5, 1.25, 3, 4]
    assert len(traces) <= 2


def test_sizes_that_depend_on_data(device):
    def function(x):
        return x[x > 0].exp().cumsum(0) * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, backend="cobia", fullgraph=True)
        with pytest.warns(UserWarning, match="leaves aten.index.Tensor to PyTorch"):
            for values in ([1.0, -1, 2], [-1.0, -2, -3], [3.0, 2, 1]):
                assert_close(compiled(x := torch.tensor(values, device=device)), function(x))


def test_empty_tensors(device):
    assert_matches_eager(perceptron(device, nn.LayerNorm(8), nn.Dropout()), torch.empty(0, 4, device=device))
