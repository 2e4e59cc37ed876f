"""Train a tiny network to tell shapes apart, from the manifest that the demo selected."""

import torch
from torch import nn

import loaders


def main() -> None:
    dataset = loaders.ManifestDataset("train.manifest", columns=["jpg", "cls"], images="tensor")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = loaders.Loader(dataset, batch_size=32, shuffle=True, device=device)

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.AdaptiveMaxPool2d(1)),
        *(nn.Flatten(), nn.Linear(32, 3)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(1, 5):
        total = correct = 0.0
        for batch in loader:
            logits = model(batch["jpg"] / 255)
            loss = nn.functional.cross_entropy(logits, batch["cls"])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item()
            correct += (logits.argmax(1) == batch["cls"]).sum().item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}, {correct / len(dataset):.0%} right")


if __name__ == "__main__":
    main()
