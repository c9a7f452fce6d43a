"""Parts of one's own, layers that differ, earlier ids and the lookup table, in the model alone."""

import json
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moe_lightning import (
    Architecture,
    Block,
    CausalLM,
    Embedding,
    Experts,
    Head,
    LookupConfig,
    MoEConfig,
    MoELayer,
    PartsConfig,
    Router,
    UserError,
    generate,
)
from moe_lightning.model.accounting import measure, measure_model
from moe_lightning.model.architecture import RouterConfig
from moe_lightning.model.context import KVCache, TokenHistory

# Embedding and head 2 × 320, attention 2 × 1,024, norms 5 × 16, routers 2 × 64, and 2 × 4 experts of 768.
ARCH = Architecture(20, 16, 2, 2, 12, 32, moe=MoEConfig(4, 2), init="torch")
TOTAL, ACTIVE, EXPERT = 9040, 9040 - 4 * 768, 768
FLOPS = 6 * (320 + 2 * (1024 + 64 + 2 * 768)) + 12 * 2 * 16 * 12
IDS = torch.randint(20, (3, 12), generator=torch.Generator().manual_seed(0))


def with_parts(arch=ARCH, **parts):
    return replace(
        arch, parts=PartsConfig(**{name: f"{__name__}.{cls.__name__}" for name, cls in parts.items()})
    )


def with_router(cls):
    return replace(ARCH, moe=replace(ARCH.moe, router=RouterConfig(f"{__name__}.{cls.__name__}")))


class SameHead(Head): ...


class SameLayer(MoELayer): ...


class Twice(Block):
    def forward(self, x, context, previous=None):
        return super().forward(super().forward(x, context)[0], context, previous)


class WithoutLayer(Block):
    def __init__(self, arch, layer, seed):
        super().__init__(arch, layer, seed)
        self.ffn = nn.Sequential(self.ffn)


class WithPrevious(Embedding):
    def __init__(self, arch):
        super().__init__(arch)
        self.before = nn.Embedding(arch.vocab_size + 1, arch.d_model)

    def forward(self, token_ids, context):
        return super().forward(token_ids) + self.before(context.earlier_ids(1) + 1)


class Gained(Experts):
    """Each expert has a gain, and all have one matrix in common."""

    def __init__(self, arch, hidden, experts):
        super().__init__(arch, hidden, experts)
        self.gain = nn.Parameter(torch.ones(experts))
        self.common = nn.Linear(arch.d_model, arch.d_model, bias=False)

    def forward(self, x, experts, weights, networks, empty=None):
        return super().forward(self.common(x), experts, weights * self.gain[experts], networks, empty)


class AllAtOnce(Experts):
    def forward(self, x, experts, weights, networks, empty=None):
        gate, up = torch.einsum("td,ehd->teh", x, networks.w_in).chunk(2, dim=-1)
        outputs = torch.einsum("teh,edh->ted", F.silu(gate) * up, networks.w_out)
        return (outputs * x.new_zeros(outputs.shape[:2]).scatter(1, experts, weights)[..., None]).sum(1)


class NeedsValues(Head):
    def __init__(self, arch):
        super().__init__(arch)
        self.limit = float(self.weight.abs().max())

    def forward(self, hidden, embedding):
        return super().forward(hidden, embedding) / max(self.limit, float(hidden.abs().max()))


class TwoBack(Router):
    def select(self, scores, token_ids):
        first = (self.earlier_ids(2) + 1) % 4
        return torch.stack([first, (first + 1) % 4], dim=-1)


class GuessesTheRows(Router):
    def select(self, scores, token_ids):
        first = F.pad(token_ids[:-1], (1, 0)) % 4
        return torch.stack([first, (first + 1) % 4], dim=-1)


@pytest.mark.parametrize("parts", [{"head": SameHead}, {"moe": SameLayer}])
def test_a_subclass_that_changes_nothing_starts_and_counts_as_ours(parts):
    ours, own = (CausalLM(arch, seed=3).state_dict() for arch in (ARCH, with_parts(**parts)))
    assert list(own) == list(ours)
    torch.testing.assert_close(own, ours, rtol=0, atol=0)
    assert measure(with_parts(**parts)) == measure(ARCH) == (TOTAL, ACTIVE, 8 * EXPERT, FLOPS, ())


def test_tracing_agrees_with_the_formula_on_an_unusual_model():
    moe = MoEConfig(4, 3, shared_experts=1, zero_experts=2, dense_layers=1, by_layer={2: {"num_experts": 6}})
    unusual = {"ffn_bias": True, "tie_embeddings": True, "positions": "learned", "n_kv_heads": 1}
    arch = replace(ARCH, n_layers=3, moe=moe, lookup=LookupConfig(50), **unusual)
    for measured in (None, [1.25, 2.5]):
        assert measure(with_parts(arch, head=SameHead), measured) == measure(arch, measured)


def test_a_block_that_runs_twice_costs_twice_and_its_weights_count_once():
    assert measure(with_parts(block=Twice)) == (TOTAL, TOTAL, 8 * EXPERT, 2 * FLOPS - 6 * 320, ())


def test_of_a_table_or_a_stack_only_what_a_token_reads_is_active():
    assert measure(with_parts(embedding=WithPrevious))[:2] == (TOTAL + 21 * 16, ACTIVE + 16)
    size = measure(with_parts(experts=Gained))
    assert size[:2] == (TOTAL + 2 * (4 + 256), ACTIVE + 2 * (2 + 256))
    assert size[3:] == (FLOPS + 6 * 2 * 256, ())


def test_what_cannot_be_counted_is_said():
    size = measure(with_parts(experts=AllAtOnce))
    assert size.active_parameters == TOTAL and size.flops_per_token == FLOPS + 6 * 4 * EXPERT
    assert "how much of blocks.0.ffn.experts.w_in and 3 more" in size.uncounted[0]
    size = measure(with_parts(head=NeedsValues))
    assert size[:2] == (TOTAL, ACTIVE) and "cannot be traced" in size.uncounted[0]


def test_a_model_that_was_changed_is_counted_as_it_is_and_no_hook_fires():
    model, calls = CausalLM(ARCH, seed=0), []
    model.head.register_forward_hook(lambda *_: calls.append(1))
    assert measure_model(model) == measure(ARCH)
    model.blocks[1].ffn.experts = model.blocks[0].ffn.experts
    assert measure_model(model) == (TOTAL - 4 * EXPERT, ACTIVE, 4 * EXPERT, FLOPS, ())
    assert not calls and model.training and not model.head.weight.is_meta
    model.head.lock = threading.Lock()
    size = measure_model(model)
    assert size.total_parameters == TOTAL - 4 * EXPERT and "cannot be copied" in size.uncounted[0]


def test_the_dense_twin_gets_the_parts_that_it_has_a_place_for():
    arch = with_parts(replace(ARCH, lookup=LookupConfig()), head=SameHead, moe=SameLayer, experts=Gained)
    twin = arch.dense_twin()
    assert list(twin.parts.chosen()) == ["head"] and twin.lookup == arch.lookup
    with pytest.raises(UserError, match=r"parts\.moe has no place in a dense model"):
        replace(arch, moe=None)


@pytest.mark.parametrize(
    "parts, message",
    [({"head": Twice}, "must name a subclass of Head"), ({"block": WithoutLayer}, r"as self\.ffn")],
)
def test_a_part_that_does_not_fit_is_refused(parts, message):
    with pytest.raises(UserError, match=message):
        CausalLM(with_parts(**parts))


def test_earlier_ids_stop_at_the_row_the_padding_and_the_document():
    ids = torch.tensor([[5, 6, 7, 8], [1, 2, 3, 4]])
    assert TokenHistory(ids, 4).earlier_ids(1).tolist() == [[-1, 5, 6, 7], [-1, 1, 2, 3]]
    assert TokenHistory(ids, 4).earlier_ids(9).tolist() == [[-1] * 4] * 2
    assert TokenHistory(ids, 1).earlier_ids(2).tolist() == [[6], [2]]
    real, documents = ids != 1, torch.tensor([[0, 0, 1, 1], [-1, -1, -1, -1]])
    assert TokenHistory(ids, 4, real, documents).earlier_ids(1).tolist() == [[-1, 5, -1, 7], [-1, -1, 2, 3]]
    with pytest.raises(UserError, match="later tokens"):
        TokenHistory(ids, 4).earlier_ids(-1)


def test_a_router_gets_earlier_ids_in_the_model_and_in_a_layer_on_its_own():
    expected = (F.pad(IDS, (2, 0), value=-1)[:, :12].flatten() + 1) % 4
    assert torch.equal(CausalLM(with_router(TwoBack))(IDS).routings[1].experts[:, 0], expected)
    layer = MoELayer(with_router(TwoBack))
    assert torch.equal(layer(torch.randn(3, 12, 16), IDS)[1].experts[:, 0], expected)
    with pytest.raises(UserError, match="needs the token ids"):
        layer(torch.randn(3, 12, 16))


@pytest.fixture
def looking_back():
    arch = with_parts(replace(with_router(TwoBack), lookup=LookupConfig(97, 3)), embedding=WithPrevious)
    model = CausalLM(arch, seed=0).eval().requires_grad_(False)
    model.lookup.weight.normal_(generator=torch.Generator().manual_seed(0))
    return model


def test_parts_that_look_back_give_the_same_with_a_cache_padding_or_documents(looking_back):
    whole, cache = looking_back(IDS).logits, KVCache(12)
    pieces = [looking_back(piece, cache=cache).logits for piece in IDS.split([1, 6, 2, 1, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), whole)
    alone, is_late = looking_back(IDS[:, 5:]).logits, (torch.arange(12) >= 5).expand(3, -1)
    torch.testing.assert_close(looking_back(IDS, document_ids=is_late.long()).logits[:, 5:], alone)
    padded = looking_back(IDS, is_late, (torch.arange(12) - 5).clamp(min=0))
    torch.testing.assert_close(padded.logits[:, 5:], alone)


def test_a_router_that_does_not_know_of_the_cache_still_generates_what_full_passes_give():
    model, ids = CausalLM(with_router(GuessesTheRows), seed=1).eval(), [3, 1]
    for layer in model.moe_layers():
        layer.experts.w_out.data *= 30
    while len(ids) < 12:
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert generate(model, [ids[:2]], 10, temperature=0) == [ids[2:]]


def test_the_table_starts_as_no_change_and_its_row_is_added_before_every_block():
    arch = replace(ARCH, lookup=LookupConfig(1))
    plain, model = CausalLM(ARCH, seed=0), CausalLM(arch, seed=0)
    assert torch.equal(model(IDS).logits, plain(IDS).logits)
    row = model.lookup.weight.data.normal_()[0]
    for block in plain.blocks:
        block.register_forward_pre_hook(lambda _, args: (args[0] + row, *args[1:]))
    torch.testing.assert_close(model(IDS).logits, plain(IDS).logits)
    assert measure(replace(ARCH, lookup=LookupConfig(10**6))) == (
        TOTAL + 16 * 10**6,
        ACTIVE + 16,
        6144,
        FLOPS,
        (),
    )


@pytest.mark.parametrize("rows", [8191, 8192, 10_000])
def test_the_hash_fills_the_table_about_as_well_as_chance(rows):
    table = CausalLM(replace(ARCH, lookup=LookupConfig(rows))).lookup
    pairs = torch.cartesian_prod(torch.arange(90), torch.arange(90))
    used = len(table.rows_for(TokenHistory(pairs, 2))[:, 1].unique())
    assert used > 0.97 * rows * (1 - (1 - 1 / rows) ** len(pairs))


def test_layers_differ_in_router_and_in_the_number_and_size_of_experts():
    by_layer = {"1": {"num_experts": 6, "d_expert": 8}, 0: {"router.class_path": "HashRouter"}}
    arch = replace(ARCH, moe=replace(ARCH.moe, by_layer=by_layer))
    first, second = CausalLM(arch).moe_layers()
    assert (type(first.router).__name__, first.experts.w_out.shape) == ("HashRouter", (4, 16, 16))
    assert (type(second.router), second.experts.w_out.shape) == (Router, (6, 16, 8))
    total = TOTAL - 64 + 32 - 4 * 768 + 6 * 384
    assert measure(arch)[:2] == (total, total - 2 * 768 - 4 * 384)
    assert arch.dense_twin().d_ff == (32 + 16) / 2
    assert Architecture.from_dict(json.loads(json.dumps(arch.to_dict()))) == arch


def test_another_router_in_one_layer_does_not_get_the_arguments_of_the_others():
    by_layer = {0: {"router.class_path": "Router"}, 1: {"router.scale": 2.0}}
    moe = MoEConfig(router=RouterConfig("TopPRouter", {"p": 0.5}), by_layer=by_layer)
    assert [moe.at_layer(layer).router.init_args for layer in (0, 1)] == [{}, {"p": 0.5}]


@pytest.mark.parametrize(
    "by_layer, message",
    [
        ({2: {"top_k": 1}}, r"by_layer\.2 names no MoE layer. Those are 0, 1"),
        ({-1: {"top_k": 1}}, "layer numbers from 0"),
        ({1: {"num_experts": 1}}, r"by_layer\.1: .*top_k \(2\) must not exceed"),
        ({1: {"every": 2}}, r"no setting model\.arch\.moe\.by_layer\.1\.every"),
        ({1: {"router.name": "x"}}, r"no setting .*\.1\.router\.name"),
        ({1: 16}, "must hold `key: value`"),
        ([4, 16], "must map layers to settings"),
    ],
)
def test_a_mistake_in_by_layer_is_refused_by_name(by_layer, message):
    with pytest.raises(UserError, match=message):
        replace(ARCH, moe=replace(ARCH.moe, by_layer=by_layer))
