"""Ports of `keras_forms.py`, with and without faults."""

import torch
from loaders import heights
from torch import nn
from torch.nn import functional
from torch_models import WIDTH, WORDS, Net

from torch_impl.layers import BatchNorm


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) / 3)


def _conv_lstm(gates, activation=torch.tanh, **convolutions):
    def forward(self, video):
        state = cell = video.new_zeros(len(video), 3, 4, 4)
        states = []
        for frame in video.unbind(1):
            write, forget, read, value = gates(self, frame, state).chunk(4, dim=1)
            cell = forget.sigmoid() * cell + write.sigmoid() * activation(value)
            state = read.sigmoid() * cell.tanh()
            states.append(state)
        return self.head(torch.stack(states, axis=1))

    head = nn.Sequential(nn.Dropout(0.2), nn.Flatten(), nn.Linear(144, 3))
    return Net(forward, head=head, **convolutions)


def conv_lstm(activation=torch.tanh):
    def gates(self, frame, state):
        return self.both(torch.cat([state, frame], 1))

    return _conv_lstm(gates, activation, both=nn.Conv2d(5, 12, 3, padding=1))


def conv_lstm_with_softsign():
    return conv_lstm(functional.softsign)


def two_convolutions():
    return _conv_lstm(
        lambda self, frame, state: self.x(frame) + self.h(state),
        x=nn.Conv2d(2, 12, 3, padding=1),
        h=nn.Conv2d(3, 12, 3, padding=1, bias=False),
    )


def frames():
    return Net(
        lambda self, x: self.head(self.each(x.flatten(0, 1)).tanh().reshape(len(x), -1)),
        each=nn.Conv2d(2, 4, 3),
        head=nn.Linear(48, 3),
    )


def cells():
    def forward(self, x):
        state = None
        for step in self.stacked(x)[0].unbind(1):
            state = self.lstm(step, state)
        return self.head(self.gru(x[:, 0], state[0]))

    lstm = nn.LSTMCell(5, 6)
    lstm.bias_hh.requires_grad_(False).zero_()
    stacked = nn.GRU(4, 5, num_layers=2, batch_first=True)
    return Net(forward, stacked=stacked, lstm=lstm, gru=nn.GRUCell(4, 6), head=nn.Linear(6, 3))


def gated_cell():
    def forward(self, x):
        state = x.new_zeros(len(x), 5)
        for step in x.unbind(1):
            both = torch.cat([step, state], -1)
            state = self.gate(both).sigmoid() * self.value(both).tanh()
        return self.head(state)

    return Net(forward, gate=nn.Linear(9, 5), value=nn.Linear(9, 5), head=nn.Linear(5, 3))


def decoder():
    return nn.Sequential(
        nn.Linear(6, 18, bias=False),
        BatchNorm(18),
        nn.Dropout(0.2),
        nn.Unflatten(1, (3, 2, 3)),
        nn.Conv2d(3, 8, 3, padding=1),
        nn.PixelShuffle(2),
    )


def _loaded_decoder(kernel):
    model = nn.Sequential(nn.Linear(6, 48, bias=False), nn.Unflatten(1, (2, 4, 6)))
    model[0].weight.data = kernel.flatten(1).T / 300
    return model


def loaded_as_it_is():
    return _loaded_decoder(torch.arange(6.0 * 48).reshape(6, 48))


def loaded_and_reordered():
    return _loaded_decoder(torch.arange(6.0 * 48).reshape(6, 4, 6, 2).permute(0, 3, 1, 2))


def llama_block(activation=functional.silu):
    def forward(self, x):
        heads = (
            each(x).unflatten(-1, (-1, 2)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return self.head((self.up(x) * activation(self.gate(x)))[:, -1])

    widths = {"q": WIDTH, "k": 4, "v": 4, "out": WIDTH, "up": 6, "gate": 6}
    linears = {name: nn.Linear(WIDTH, width) for name, width in widths.items()}
    return Net(forward, head=nn.Linear(6, 3), **linears)


def gated_by_gelu():
    return llama_block(functional.gelu)


def extracted_patches():
    def forward(self, x):
        patches = functional.unfold(x, 4, stride=4).transpose(1, 2)
        return self.head(self.embed(patches).tanh().flatten(1))

    return Net(forward, embed=nn.Linear(48, 5), head=nn.Linear(20, 3))


def normalized_mlp():
    def forward(self, x):
        x = functional.dropout(functional.linear(x, self.w, self.b).tanh(), 0.2, self.training)
        return functional.layer_norm(x, (6,), self.scale, self.shift, 1e-3) @ self.v + self.c

    shapes = {"w": (6, 6), "b": (6,), "scale": (6,), "shift": (6,), "v": (6, 3), "c": (3,)}
    return Net(forward, **{name: parameter(*shape) for name, shape in shapes.items()})


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def normalized_channels():
    return nn.Sequential(
        nn.Conv2d(3, 9, 4, 4), ChannelNorm(9, 1e-3), nn.Flatten(), nn.Linear(36, 3)
    )


def cosine_head():
    def forward(self, x):
        features = self.filters(x).tanh().mean((2, 3))
        return functional.linear(features, functional.normalize(self.centers))

    return Net(forward, filters=nn.Conv2d(3, 4, 3, bias=False), centers=parameter(3, 4))


def text_cnn():
    return Net(
        lambda self, x: self.head(self.conv(self.table(x)[:, None]).tanh().flatten(1)),
        table=nn.Embedding(WORDS, 4, sparse=True),
        conv=nn.Conv2d(1, 5, (2, 4)),
        head=nn.Linear(25, 3),
    )


def skips(residual=True):
    def forward(self, x):
        total = 0
        for inner, skip, back in self.blocks:
            hidden = inner(x).tanh()
            total = total + skip(hidden)
            update = back(hidden)
            x = x + update if residual else x
        return total

    blocks = ([nn.Linear(6, n), nn.Linear(n, 3), nn.Linear(n, 6)] for n in (4, 5))
    return Net(forward, blocks=nn.ModuleList(map(nn.ModuleList, blocks)))


def unused_residuals():
    return skips(residual=False)


def mean_and_scale():
    return Net(lambda self, x: (self.m(x), self.s(x)), m=nn.Linear(6, 1), s=nn.Linear(6, 1))


def likelihood(scales=1):
    return lambda out, y: ((y - out[0]) / out[1].exp()).square() / 2 + scales * out[1]


def twice_the_scale():
    return likelihood(2)


def contrastive(temperature=1):
    return Net(
        lambda self, x: self.left(x[:, :3]) @ self.right(x[:, 3:]).T / temperature,
        left=nn.Linear(3, 4),
        right=nn.Linear(3, 4),
    )


def colder():
    return contrastive(0.9)


def matching():
    return lambda scores: functional.cross_entropy(scores, torch.arange(len(scores)))


def _dropping_samples(keep):
    def forward(self, x):
        x = self.hidden(x)
        return self.head(x * keep(x.new_empty(len(x), 1)) / 0.75 if self.training else x)

    return Net(forward, hidden=nn.Linear(6, WIDTH), head=nn.Linear(WIDTH, 3))


def keeps_below():
    return _dropping_samples(lambda like: torch.rand_like(like) < 0.75)


def keeps_above():
    return _dropping_samples(lambda like: torch.rand_like(like) > 0.75)


def keeps_by_bernoulli():
    return _dropping_samples(lambda like: like.bernoulli_(0.75))


def alpha_dropout(dropout=nn.AlphaDropout):
    return nn.Sequential(nn.Linear(6, WIDTH), nn.SELU(), dropout(0.25), nn.Linear(WIDTH, 3))


def plain_dropout():
    return alpha_dropout(nn.Dropout)


def dropping_most():
    return nn.Sequential(nn.Linear(6, WIDTH), nn.Dropout(0.75), nn.Linear(WIDTH, 3))


def einsum():
    def forward(self, x):
        return self.head(torch.einsum("ntc,chd->nthd", x, self.kernel).flatten(1))

    return Net(forward, kernel=parameter(4, 2, 3), head=nn.Linear(42, 3))


def softmax_along_rows():
    return Net(lambda self, x: self.scores(x).view(-1, 3, 3).softmax(1), scores=nn.Linear(6, 9))


def three_outputs(in_evaluation=1):
    def forward(self, x):
        return self.a(x) * (1 if self.training else in_evaluation), self.b(x), self.c(x)

    return Net(forward, a=nn.Linear(6, 1), b=nn.Linear(6, 2), c=nn.Linear(6, 4))


def scaled_in_evaluation():
    return three_outputs(5)


def all_squared():
    return lambda out: torch.cat(out, 1).square().mean()


def adapted(unbiased=False):
    def forward(self, x):
        x = (x - self.mean) / self.std
        return self.value(x) * self.gate(x).tanh()

    model = Net(forward, value=nn.Linear(6, 3), gate=nn.Linear(6, 3))
    x = torch.from_numpy(heights()["x"])
    model.register_buffer("mean", x.mean(0))
    model.register_buffer("std", x.double().std(0, unbiased=unbiased).float())
    return model


def adapted_unbiased():
    return adapted(unbiased=True)


def resized():
    upsampling = nn.Upsample(scale_factor=2, mode="bilinear")
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), upsampling, nn.Flatten(), nn.Linear(288, 3))


def clipped(limit=50):
    return Net(
        lambda net, x: net.head(net.hidden(x).relu().clamp(-50, limit)),
        hidden=nn.Linear(6, 5),
        head=nn.Linear(5, 3),
    )


def clipped_higher():
    return clipped(60)


def one_tower_call():
    def forward(net, x):
        left, right = net.tower(torch.cat(x.chunk(2, dim=1))).chunk(2)
        return net.head(left * right)

    return Net(forward, tower=nn.Sequential(nn.Linear(3, 4), BatchNorm(4)), head=nn.Linear(4, 3))


def experts():
    def forward(net, x):
        logits = torch.stack([each(x) for each in net.experts], dim=1)
        return (net.gate(x).softmax(1)[..., None] * logits).sum(1)

    every = nn.ModuleList(nn.Linear(6, 3) for _ in range(2))
    return Net(forward, gate=nn.Linear(6, 2), experts=every)


def left_to_sum():
    return nn.Linear(6, 4)


def error_of_sum():
    return lambda parts, y: functional.mse_loss(parts.sum(1, keepdim=True), y)


def response_normalized():
    normalization = nn.LocalResponseNorm(3, alpha=0.3, beta=0.75, k=2)
    return nn.Sequential(nn.Conv2d(3, 4, 3), normalization, nn.Flatten(), nn.Linear(144, 3))


def graph_attention(heads=2, slope=0.2):
    def forward(net, x):
        scores = net.scores(x).unflatten(-1, (heads, 7)).transpose(1, 2)
        weights = functional.leaky_relu(scores, slope).softmax(-1)
        mixed = functional.dropout(weights, 0.2, net.training) @ x[:, None]
        return net.head(mixed.amax(1).flatten(1))

    return Net(forward, scores=nn.Linear(4, heads * 7), head=nn.Linear(28, 3))


def a_head_for_each_node():
    return graph_attention(heads=7)


def with_the_default_slope():
    return graph_attention(slope=0.01)


def mixed_tokens():
    mixer = nn.Sequential(nn.Dropout(0.2), nn.Linear(7, 6), nn.Flatten(), nn.Linear(30, 3))
    return Net(lambda net, x: net.mixer(net.first(x).mT), first=nn.Linear(4, 5), mixer=mixer)


def enlarged(factor=1):
    def forward(net, x):
        return net.head(
            functional.interpolate(net.first(x), scale_factor=2, mode="bilinear") * factor
        )

    head = nn.Sequential(nn.Conv2d(256, 2, 1), nn.Flatten(), nn.Linear(288, 3))
    return Net(forward, first=nn.Conv2d(3, 256, 3), head=head)


def enlarged_and_scaled():
    return enlarged(factor=1.0001)


def stock_towers():
    return Net(
        lambda net, x: net.head(net.tower(x[:, :3]) * net.tower(x[:, 3:])),
        tower=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, eps=1e-3, momentum=0.01)),
        head=nn.Linear(4, 3),
    )
