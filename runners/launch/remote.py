"""What SSH starts on another host: an agent that answers on its standard streams."""

import os
from contextlib import suppress

from runners.launch.agent import Agent, stop_on_signal
from runners.launch.channel import Channel, ChannelError, serve

if __name__ == "__main__":
    channel, agent = Channel(0, os.dup(1)), Agent()
    os.dup2(2, 1)
    stop_on_signal(agent)
    with suppress(ChannelError):
        channel.send(os.environ.get("SSH_CONNECTION", "").split()[::2])
        serve(channel, agent)
