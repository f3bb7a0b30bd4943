"""Ports of `keras_models.py`, written as a PyTorch programmer would, with and without faults."""

import math

import torch
from torch import nn
from torch.nn import functional

WORDS, STEPS, WIDTH = 24, 6, 8


class Net(nn.Module):
    """Named layers, and a function of itself and the inputs for its `forward`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def mlp():
    return nn.Sequential(nn.Linear(6, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.users = nn.Embedding(12, 4), nn.Embedding(10, 4)
        self.mlp = nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))

    def forward(self, user, item):
        return self.mlp(torch.cat([self.users(user), self.items(item)], 1)).squeeze(1)


def two_heads(as_dict=False):
    def forward(net, x):
        hidden = net.body(x).tanh()
        heads = {"kind": net.kind(hidden), "total": net.total(hidden)}
        return heads if as_dict else tuple(heads.values())

    return Net(
        forward, body=nn.Linear(6, WIDTH), total=nn.Linear(WIDTH, 1), kind=nn.Linear(WIDTH, 3)
    )


def named_heads():
    return two_heads(as_dict=True)


class Gpt(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(STEPS, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.2, batch_first=True)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        if tied:
            self.head.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(STEPS))
        future = torch.ones(STEPS, STEPS, dtype=torch.bool).triu(1)
        return self.head(self.norm(x + self.attention(x, x, x, attn_mask=future)[0]))


def untied_gpt():
    return Gpt(tied=False)


def tagger():
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.high, self.low = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 5, 3, padding=1)
        self.up, self.head = nn.ConvTranspose2d(5, 4, 2, 2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skip = self.high(x).tanh()
        low = self.low(functional.avg_pool2d(skip, 2)).tanh()
        return self.head(torch.cat([self.up(low), skip], 1))


def attending(attend, **layers):
    return Net(lambda net, x: net.head(attend(net, x).mean(1)), head=nn.Linear(WIDTH, 3), **layers)


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def written_out(net, query, key, value):
    weights = (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1)
    mixed = functional.dropout(weights, 0.25, net.training) @ value
    return net.out(mixed.transpose(1, 2).flatten(2))


def fused_qkv():
    def attend(net, x):
        query, key, value = map(heads, net.qkv(x).split(WIDTH, dim=2))
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=0.25 * net.training
        )
        return net.out(mixed.transpose(1, 2).flatten(2))

    return attending(attend, qkv=nn.Linear(WIDTH, 3 * WIDTH), out=nn.Linear(WIDTH, WIDTH))


def fused_by_head():
    def attend(net, x):
        return written_out(net, *heads(net.qkv(x)).chunk(3, dim=-1))

    return attending(attend, qkv=nn.Linear(WIDTH, 3 * WIDTH), out=nn.Linear(WIDTH, WIDTH))


def three_linears():
    def attend(net, x):
        key, query, value = heads(net.key(x)), heads(net.query(x)), heads(net.value(x))
        return written_out(net, query, key, value)

    return attending(
        attend, **{n: nn.Linear(WIDTH, WIDTH) for n in ("key", "query", "value", "out")}
    )


def multihead():
    attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.25, batch_first=True)
    return attending(lambda net, x: net.attention(x, x, x)[0], attention=attention)


def encoder_layer(batch_first=True):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, batch_first=batch_first)
    return attending(lambda net, x: net.layer(x), layer=layer)


def positions():
    return Net(
        lambda net, x: net.head(net.mix(net.drop(x + net.table)).tanh().mean(1)),
        table=nn.Parameter(torch.randn(1, 5, WIDTH) * 0.03),
        drop=nn.Dropout(0.2),
        mix=nn.Linear(WIDTH, 6),
        head=nn.Linear(6, 3),
    )


def siamese(shared=True):
    left = nn.Linear(3, 4)
    return Net(
        lambda net, x: net.head(net.left(x[:, :3]).tanh() * net.right(x[:, 3:]).tanh()),
        left=left,
        right=left if shared else nn.Linear(3, 4),
        head=nn.Linear(4, 3),
    )


def two_towers():
    return siamese(shared=False)


def classifier(features, *stacked):
    return nn.Sequential(*stacked, nn.Flatten(), nn.Linear(features, 3))


def conv1d():
    return classifier(8, nn.Conv1d(4, 5, 3), nn.ConvTranspose1d(5, 2, 2, 2))


def conv3d():
    return classifier(960, nn.Conv3d(2, 3, 2), nn.ConvTranspose3d(3, 2, 2, 2))


def channels_first():
    return classifier(144, nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Dropout(0.2))


def pointwise():
    return classifier(72, nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1), nn.Tanh())


def small_layers(epsilon=1e-6):
    def forward(net, x):
        states = net.recurrent(net.slope(net.norm(net.conv(x))).mT)[0]
        return net.head(net.last_norm(net.mix(net.first_norm(states))).flatten(1))

    recurrent = nn.RNN(5, 5, batch_first=True)
    nn.init.zeros_(recurrent.bias_hh_l0).requires_grad_(False)
    return Net(
        forward,
        last_norm=nn.RMSNorm(5, epsilon),
        first_norm=nn.RMSNorm(5, epsilon),
        conv=nn.Conv1d(4, 5, 2),
        norm=nn.InstanceNorm1d(5, affine=True),
        slope=nn.PReLU(5),
        recurrent=recurrent,
        mix=nn.Linear(5, 5),
        head=nn.Linear(30, 3),
    )


def another_rms_epsilon():
    return small_layers(1e-3)


def noisy(deviation=0.3):
    def forward(net, x):
        x = net.conv(x)
        if net.training:
            x = x + deviation * torch.randn_like(x)
            x = x * torch.empty(x.shape).normal_(1, math.sqrt(0.2 / 0.8))
        return net.head(x.flatten(1))

    return Net(forward, conv=nn.Conv2d(3, 4, 3), head=nn.Linear(144, 3))


def noisier():
    return noisy(0.4)


def noiseless():
    return classifier(144, nn.Conv2d(3, 4, 3))


def residual(keep):
    def forward(net, x):
        branch = net.branch(x).tanh()
        return net.head(x + (branch * keep(branch) / 0.7 if net.training else branch))

    return Net(forward, branch=nn.Linear(6, 6), head=nn.Linear(6, 3))


def depth_by_bernoulli():
    return residual(lambda x: x.new_empty(len(x), 1).bernoulli_(0.7))


def depth_by_uniform():
    return residual(lambda x: (0.7 + torch.rand(len(x), 1)).floor())


def vae():
    def forward(net, x):
        mean, log_variance = net.encoder(x).chunk(2, dim=1)
        code = torch.distributions.Normal(mean, (log_variance / 2).exp()).rsample()
        return net.decoder(code).sigmoid(), mean, log_variance

    return Net(forward, encoder=nn.Linear(6, 4), decoder=nn.Linear(2, 6))


def dropping_mlp():
    return nn.Sequential(nn.Linear(6, WIDTH), nn.Tanh(), nn.Dropout(0.2), nn.Linear(WIDTH, 3))


def strided():
    return classifier(
        20,
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1),
        nn.Conv2d(4, 5, 3, 2, 1),
        nn.MaxPool2d(3, 2, 1),
    )


def sentences(pool, features, **layers):
    words = nn.Embedding(WORDS, WIDTH)
    return Net(
        lambda net, x: net.head(pool(net, net.words(x))),
        words=words,
        head=nn.Linear(features, 3),
        **layers,
    )


def unmasked_gru():
    return sentences(lambda net, x: net.gru(x)[1][0], 5, gru=nn.GRU(WIDTH, 5, batch_first=True))


def unmasked_mean():
    return sentences(lambda net, x: x.mean(1), WIDTH)


def last_step(batch_first=True):
    gru = nn.GRU(4, 5, batch_first=batch_first, bidirectional=True)
    return Net(lambda net, x: net.head(net.gru(x)[0][:, -1]), gru=gru, head=nn.Linear(10, 3))


def time_first():
    return last_step(batch_first=False)


def shifted():
    def forward(net, x):
        return net.head(net.body(x).abs() + 1)

    return Net(forward, body=nn.Linear(6, WIDTH), head=nn.Linear(WIDTH, 3))


def resnet50():
    import torchvision

    return torchvision.models.resnet50(num_classes=10)


def custom_weights():
    def forward(net, x):
        hidden = net.mix(x).tanh()
        return net.head((hidden * net.score(hidden)).mean(1))

    layers = {"mix": nn.Linear(WIDTH, 6), "score": nn.Linear(6, 1, bias=False)}
    return Net(forward, **layers, head=nn.Linear(6, 3))


def patches():
    return classifier(4 * WIDTH, nn.Conv2d(3, WIDTH, 4, 4), nn.Tanh())


def jittered():
    def forward(net, x):
        return net.head(x * torch.randint(2, 9, (len(x), 1)) + 0 * torch.randn(6))

    return Net(forward, head=nn.Linear(6, 3))


def repeating_noise():
    def forward(net, x):
        x = net.conv(x)
        if net.training:
            x = x + 0.3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(1))
            x = x * torch.empty(x.shape).normal_(1, math.sqrt(0.2 / 0.8))
        return net.head(x.flatten(1))

    return Net(forward, conv=nn.Conv2d(3, 4, 3), head=nn.Linear(144, 3))


def one_column():
    return nn.Sequential(nn.Linear(6, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
