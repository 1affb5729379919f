"""torch's compiler is imported only by a run that uses it."""

import subprocess
import sys

SCRIPT = """
import copy, sys
import torch
from orchestrator.training.dynamo import building_ddp, defer_dynamo

torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=0, world_size=1)
start, inputs = torch.nn.Linear(4, 4), torch.randn(3, 4)
kinds = [kind for kind in vars(torch.optim).values() if hasattr(kind, "step")]
kinds = [kind for kind in kinds if kind.__name__ not in ("Optimizer", "Muon", "SparseAdam")]

def train(kind):
    with building_ddp():
        model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(start))
    optimizer = kind(model.parameters(), lr=0.1)

    def closure():
        optimizer.zero_grad()
        (loss := model(inputs).square().sum()).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
        optimizer.load_state_dict(optimizer.state_dict())
    assert torch.is_grad_enabled()
    return model.state_dict()

defer_dynamo()
without = {kind: train(kind) for kind in kinds}
assert "torch._dynamo" not in sys.modules and "_dynamo" not in vars(torch)
with building_ddp():
    assumed = torch._dynamo.utils.get_optimize_ddp_mode()
    assert torch._dynamo.config is sys.modules["torch._dynamo"].config
assert assumed == torch._dynamo.utils.get_optimize_ddp_mode()
for kind in kinds:
    torch.testing.assert_close(train(kind), without[kind], rtol=0, atol=0)

graphs = []
model = copy.deepcopy(start)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(inputs).sum().backward()
compile = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
compile(lambda: optimizer.step())()
assert graphs and not torch.equal(model.bias, start.bias)
graphs.clear()
compile(lambda: optimizer.zero_grad(set_to_none=False))()
assert not graphs
torch.distributed.destroy_process_group()
"""


def test_optimizers_and_ddp_do_the_same_without_it_and_can_still_be_compiled(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "meeting"], check=True)
