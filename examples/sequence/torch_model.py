"""A classifier of token sequences: the port."""

from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from torch_impl.optimizers import AdamW


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        table = nn.Embedding(30, 16, sparse=True)  # Keras's optimizers see each token's gradient.
        nn.init.uniform_(table.weight, -0.05, 0.05)
        self.embed = nn.Sequential(table, nn.Dropout(0.1))
        self.lstm = nn.LSTM(16, 16, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)
        self.norm = nn.LayerNorm(32, eps=1e-3)
        self.head = nn.Linear(32, 4)
        for name, bias in self.lstm.named_parameters():
            if name.startswith("bias_hh"):  # Keras has one bias. Two would learn twice as fast.
                nn.init.zeros_(bias).requires_grad_(False)

    def forward(self, tokens: Tensor) -> Tensor:
        x, _ = self.lstm(self.embed(tokens))
        x = self.norm(x + self.attention(x, x, x, need_weights=False)[0])
        return self.head(x.mean(dim=1))


def optimizer(model: nn.Module) -> tuple[AdamW, CosineAnnealingLR]:
    adamw = AdamW(model.parameters(), lr=0.01, weight_decay=0.01, global_clipnorm=1.0)
    return adamw, CosineAnnealingLR(adamw, T_max=315)
