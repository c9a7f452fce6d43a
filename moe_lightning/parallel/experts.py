"""Expert parallelism: each process holds some of a layer's experts, and tokens travel to them."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.errors import require
from moe_lightning.kernels.autograd import Context
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.model.feedforward import Experts
from moe_lightning.model.moe import ExpertInputs
from moe_lightning.model.routing import Routing
from moe_lightning.shards import local

STACKS = ("w_in", "w_out", "b_in", "b_out")  # the weights of `Experts` that are shared out


def check_spreadable(experts: Experts) -> None:
    """Refuse a subclass that would compute something else when each token visits its experts one by one."""
    if type(experts) is Experts:
        return
    problem = f"expert_parallel cannot share out {type(experts).__name__}, since"
    cure = "Use --trainer.strategy=fsdp2"
    others = [
        name for name, _ in (*experts.named_parameters(), *experts.named_buffers()) if name not in STACKS
    ]
    require(not others, f"{problem} it has further weights ({', '.join(others)}). {cure}")

    generator = torch.Generator().manual_seed(0)
    chosen = range(min(2, len(experts.w_in)))
    networks = experts.eval().weights()
    networks = networks.map_tensors(
        lambda stack: torch.randn(stack[: len(chosen)].shape, generator=generator)
    )
    x = torch.randn(4, networks.w_in.shape[-1], generator=generator)
    weights = torch.rand(4, len(chosen), generator=generator)
    together = experts(x, torch.tensor([chosen] * 4), weights, networks, None)
    apart = torch.zeros_like(together)
    for expert in chosen:
        own = networks.expert(expert).map_tensors(lambda weight: weight[None])
        output = experts(x, torch.zeros(4, 1, dtype=torch.long), torch.ones(4, 1), own, None)
        apart += weights[:, expert, None] * output
    is_same = (together - apart).norm() <= 1e-3 * together.norm()
    require(
        is_same, f"{problem} its result is not a weighted sum over the `networks` that it is given. {cure}"
    )


class _Exchange(torch.autograd.Function):
    """An uneven all-to-all of rows. Their gradients go back the way they came."""

    @staticmethod
    def forward(
        ctx: Context, rows: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.settings = (send, receive, group)
        received = rows.new_empty(sum(receive), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), receive, send, group=group)
        return received

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None, None]:
        send, receive, group = ctx.settings
        return _Exchange.apply(grad, receive, send, group), None, None, None


class AllToAllDispatch:
    """Takes the place of `dispatch_locally`. Process r of `group` holds the r-th slice of the experts."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.size = dist.get_world_size(group)

    @torch.compiler.disable  # the number of rows that arrive changes with every batch
    def __call__(self, x: Tensor, routing: Routing, networks: FeedForwardWeights) -> ExpertInputs:
        count = routing.num_experts
        chosen = routing.experts
        if routing.empty is not None:  # empty slots sort last, and are not sent
            chosen = chosen.masked_fill(routing.empty, count)
        chosen, order = chosen.flatten().sort(stable=True)
        outgoing = chosen.new_zeros(count + 1).scatter_add_(0, chosen, torch.ones_like(chosen))[:count]
        incoming = torch.empty_like(outgoing)  # [process, local expert], flattened
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        # The numbers of rows for and from each process. Read together, they wait for a GPU only once.
        send, receive = torch.stack([outgoing, incoming]).view(2, self.size, -1).sum(-1).tolist()

        rows = x.index_select(0, order[: sum(send)] // routing.top_k)
        if torch.is_autocast_enabled(x.device.type):  # the experts would cast them anyway
            rows = rows.to(torch.get_autocast_dtype(x.device.type))
        rows = _Exchange.apply(rows, send, receive, self.group)
        local_ids = torch.arange(count, device=x.device) % (count // self.size)
        experts = local_ids.repeat_interleave(incoming, output_size=sum(receive))[:, None]

        def combine(computed: Tensor) -> Tensor:
            returned = _Exchange.apply(computed.to(rows.dtype), receive, send, self.group)
            if len(returned) < len(order):
                returned = F.pad(returned, (0, 0, 0, len(order) - len(returned)))
            by_token = returned.index_select(0, order.argsort()).unflatten(0, routing.experts.shape)
            return (by_token * routing.weights[..., None]).sum(1).to(x.dtype)

        weights = routing.weights.new_ones(experts.shape)  # `combine` applies the real ones
        return ExpertInputs(rows, experts, weights, networks.map_tensors(local), None, combine)
