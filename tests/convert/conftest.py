import pytest
import torch
import transformers

from moe_lightning.data.tokenize.tokenizers import ByteTokenizer
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint import checkpoint_contents, write_file
from moe_lightning.runs.folder import RunFolder

VOCAB = 257

EXPERTS = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@torch.no_grad()
def scramble(model):
    """Fresh norms are all 1 and fresh biases all 0, which would hide a weight put in the wrong place."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator) + ("norm" in name))
    return model.eval()


@pytest.fixture
def ids():
    return torch.randint(VOCAB, (3, 24), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def ours():
    """A small random model. `biased` moves its selection biases, as a bias balancer would have."""

    def build(biased=False, **settings):
        small = {"vocab_size": VOCAB, "d_model": 32, "n_layers": 3, "d_ff": 48, "context_length": 64}
        model = scramble(CausalLM(Architecture.from_dict(small | settings), seed=0))
        for layer in model.moe_layers() if biased else []:
            layer.router.selection_bias.uniform_(-0.3, 0.3, generator=torch.Generator().manual_seed(2))
        return model

    return build


@pytest.fixture
def theirs():
    """A small random model of one of transformers' families."""

    def build(model_type, **settings):
        small = {
            "vocab_size": VOCAB,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 512,
            "eos_token_id": None,
        }
        config = transformers.AutoConfig.for_model(
            model_type, **small | EXPERTS.get(model_type, {}) | settings
        )
        model = scramble(transformers.AutoModelForCausalLM.from_config(config))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.uniform_(-0.3, 0.3, generator=torch.Generator().manual_seed(2))
        return model

    return build


@pytest.fixture
def as_run(tmp_path):
    def write(model, tokenizer=None):
        folder = RunFolder(tmp_path / "run")
        folder.checkpoints.mkdir(parents=True)
        stored = (tokenizer or ByteTokenizer()).to_dict()
        write_file(folder.last, checkpoint_contents(model, stored))
        return str(folder.path)

    return write
