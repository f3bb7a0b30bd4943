"""A right port that is a LightningModule, with an optimizer and a scheduler of its own."""

from faithful import Net
from lightning.pytorch import LightningModule
from torch.nn import functional as F
from torch.optim import lr_scheduler

from torch_impl import optimizers


class LitNet(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x):
        return F.log_softmax(self.net(x), dim=1)

    def configure_optimizers(self):
        optimizer = optimizers.SGD(self.parameters(), 0.05, momentum=0.9)
        scheduler = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def its_own(model):
    return model.configure_optimizers()


class TwoGroups(LitNet):
    def configure_optimizers(self):
        first, *others = self.parameters()
        return optimizers.Adam([{"params": [first]}, {"params": others}])
