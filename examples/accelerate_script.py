"""An ordinary Hugging Face Accelerate script, which knows nothing of oxteam.

oxteam submit --nodes 2 -- python accelerate_script.py
"""

import torch
from accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(0)
x, model = torch.randn(4096, 4), torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)), batch_size=32)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
for inputs, targets in loader:
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
    optimizer.step()

model = accelerator.unwrap_model(model)
print(f"rank {accelerator.process_index} of {accelerator.num_processes}: weights {model.weight.tolist()}")
accelerator.save(model.state_dict(), "model.pt")
accelerator.end_training()
