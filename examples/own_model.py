"""Train a model of your own on two workers. No `if __name__ == "__main__"` guard is needed."""

import torch
import torch.nn.functional as F
from torch import nn

import oxteam


class Rings(torch.utils.data.Dataset):
    """Points in the plane, labelled by whether they lie outside the unit circle."""

    def __init__(self, rows):
        self.points = torch.randn(rows, 2)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, row):
        return {"input": self.points[row], "label": int(self.points[row].norm() > 1)}


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

with oxteam.Team.local(2) as team:
    result = oxteam.fit(
        model,
        Rings(2000),
        loss=F.cross_entropy,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.02),
        epochs=5,
        validation=Rings(500),
        metrics={"accuracy": lambda output, target: (output.argmax(1) == target).float().mean()},
        callbacks=[oxteam.EarlyStopping("val_accuracy")],
        team=team,
    )

print("samples by worker:", result.samples)
print("validation accuracy:", round(max(epoch["val_accuracy"] for epoch in result.history), 4))
