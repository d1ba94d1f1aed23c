"""Training and inference as PyTorch's tutorials write them: float32, eager, with a DataLoader."""

import copy

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

AUGMENT = transforms.Compose(
    [transforms.RandomCrop(32, 3, padding_mode="edge"), transforms.RandomHorizontalFlip()]
)


class Pictures(Dataset):
    def __init__(self, images: Tensor, labels: Tensor, *, augment: bool = False) -> None:
        self.images, self.labels = images.permute(0, 2, 3, 1).contiguous().numpy(), labels
        self.transform = transforms.Compose([AUGMENT] * augment + [transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class Plain(nn.Module):
    """The same layers and weights as a `TransferModel` of ours, in PyTorch's default layout."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
        self.backbone, self.head = model.backbone.network, model.head
        self.requires_grad_(True)

    def embed(self, pixels: Tensor) -> Tensor:
        return self.backbone((pixels - 0.5) / 0.25).mean(dim=(2, 3))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.embed(pixels))


def train_epoch(model: nn.Module, loader: DataLoader, optimiser: torch.optim.Optimizer) -> None:
    device = next(model.parameters()).device
    for pixels, labels in loader:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(pixels.to(device)), labels.to(device)).backward()
        optimiser.step()


@torch.no_grad()
def embed(model: Plain, pictures: Pictures) -> Tensor:
    device = next(model.eval().parameters()).device
    return torch.cat([model.embed(pixels.to(device)) for pixels, _ in DataLoader(pictures, 64)])


def accuracy(model: Plain, pictures: Pictures) -> float:
    predicted = model.head(embed(model, pictures)).argmax(dim=1).cpu()
    return (predicted == pictures.labels).float().mean().item()
