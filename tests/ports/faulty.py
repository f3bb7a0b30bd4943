"""Ports of `originals.py` with one planted fault each. The checker knows nothing of this file."""

import faithful
import torch
from faithful import Net
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from torch_impl import models, optimizers
from torch_impl.layers import BatchNorm
from twinrun.shared.train import plan


def _net(**changes):
    net = Net()
    for name, value in changes.items():
        setattr(net, name, value)
        vars(net)[name] = value  # Else a method of that name would come first.
    return net


def batchnorm_epsilon():
    return _net(norm=BatchNorm(4, epsilon=1e-5))


def batchnorm_momentum():
    return _net(norm=BatchNorm(4, momentum=0.01))


def batchnorm_unbiased():
    return _net(norm=nn.BatchNorm2d(4, eps=1e-3, momentum=0.01))


def batchnorm_defaults():
    return _net(norm=nn.BatchNorm2d(4))


class _ByHand(nn.Module):
    """Declares no momentum, and has the wrong one."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))
        self.register_buffer("running_mean", torch.zeros(4))
        self.register_buffer("running_var", torch.ones(4))

    def forward(self, x):
        own = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *own, self.training, 0.1, 1e-3)


def batchnorm_by_hand():
    return _net(norm=_ByHand())


def layernorm_epsilon():
    return _net(head=nn.Sequential(nn.Linear(784, 16), nn.LayerNorm(16)))


def symmetric_padding():
    return _net(pad=nn.Identity(), conv=nn.Conv2d(1, 4, 3, stride=2, padding=1))


def padded_on_the_wrong_side():
    return _net(pad=nn.ZeroPad2d((1, 0, 1, 0)))


def pooling_counts_padding():
    return _net(pool=nn.AvgPool2d(3, 1, 1))


def max_for_average():
    return _net(pool=nn.MaxPool2d(3, 1, 1))


def approximate_gelu():
    return _net(activate=nn.GELU("tanh"))


def dropout_rate():
    return _net(drop=nn.Dropout(0.8))


def dropout_missing():
    return _net(drop=nn.Identity())


def dropout_in_evaluation():
    return _net(drop=lambda x: F.dropout(x, 0.2))


def softmax_twice():
    return nn.Sequential(Net(), nn.Softmax(dim=1))


def detached():
    return _net(activate=lambda x: F.gelu(x.detach()))


def frozen():
    net = Net()
    net.conv.requires_grad_(False)
    return net


def slightly_bent():
    return _net(activate=lambda x: F.gelu(x) + 1e-4 * x * x)


def bent_backward():
    return _net(activate=lambda x: F.gelu(x) + 1e-3 * (x * x - (x * x).detach()))


def not_a_number():
    return _net(activate=lambda x: F.gelu(x) * float("nan"))


class ReshapedWidthFirst(faithful.Decoder):
    def unflatten(self, x):
        return x.reshape(-1, 4, 4, 3).permute(0, 3, 2, 1)


def two_biases():
    model = faithful.Lstm()
    model.lstm.bias_hh_l0.requires_grad_(True)
    return model


def padding_index():
    model = faithful.Lstm()
    model.embedding = faithful.embedding(padding_idx=0)
    return model


class OneHead(faithful.Transformer):
    heads = 1


class StackedWithoutDropout(faithful.Stacked):
    rate = 0.0


def doubled():
    return _net(activate=lambda x: 2 * F.gelu(x, approximate="none"))


def without_a_bias():
    return _net(last=nn.Linear(16, 10, bias=False))


def adam(model):
    return torch.optim.Adam(model.parameters())


def adam_with_keras_epsilon(model):
    return torch.optim.Adam(model.parameters(), eps=1e-7)


def adam_too_fast(model):
    return torch.optim.Adam(model.parameters(), 0.002)


def adam_beta(model):
    return optimizers.Adam(model.parameters(), beta_2=0.99)


def adam_for_the_head_only(model):
    return optimizers.Adam([*model.head.parameters(), *model.last.parameters()])


def adadelta(model):
    return torch.optim.Adadelta(model.parameters())


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), 0.001)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


def half_the_decay(model):
    optimizer = faithful.decay_for_l2(model)
    optimizer.param_groups[0]["weight_decay"] = 0.01
    return optimizer


def momentum_with_decay(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9)


def momentum_with_late_drop(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return optimizer, lr_scheduler.MultiStepLR(optimizer, [100], 0.1)


def drop_too_late(model):
    optimizer = optimizers.SGD(model.parameters(), 0.05, momentum=0.9)
    return optimizer, lr_scheduler.MultiStepLR(optimizer, [200], 0.1)


def unscaled(model):
    return optimizers.Adam(model.parameters(), 0.001)


def no_warm_up(model):
    return optimizers.Adam(model.parameters(), 0.002)


def summed_loss():
    return nn.CrossEntropyLoss(reduction="sum")


def broadcast_loss():
    return nn.MSELoss()


def _with_allreduce(change, build=Net):
    """Tampers with the gradients alone, so that the workers still agree on when to stop."""
    import horovod.torch as hvd

    real = hvd.grouped_allreduce_
    hvd.grouped_allreduce_ = lambda tensors, **options: change(real, tensors, options)
    return build()


def _own_gradients(real, tensors, options):
    real(tensors[-1:], **options)


def not_reduced():
    return _with_allreduce(_own_gradients)


def summed():
    def without_dividing(real, tensors, options):
        real(tensors, **options)
        for gradient in tensors[:-1]:
            gradient *= 2

    return _with_allreduce(without_dividing)


def same_shard():
    real = plan.shard
    plan.shard = lambda size, rank, workers: real(size, 0, workers)
    return Net()


def without_allreduce():
    return _with_allreduce(_own_gradients, models.mnist_cnn)


def without_ddp():
    from torch.nn.parallel import DistributedDataParallel

    real = DistributedDataParallel.register_comm_hook

    def unchanged(state, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    DistributedDataParallel.register_comm_hook = lambda self, *_: real(self, None, unchanged)
    return models.mnist_cnn()


def raises_when_built():
    return nn.Linear(undefined_width, 10)  # noqa: F821


def wrapped_for_horovod(model):
    import horovod.torch as hvd

    hvd.init()
    return hvd.DistributedOptimizer(adam(model))


def learns_worse(model):
    return optimizers.Adam(model.parameters(), 0.0001)


def explodes(model):
    return optimizers.SGD(model.parameters(), 1e30)
