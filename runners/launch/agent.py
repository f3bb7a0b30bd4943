"""What SSH starts on another host: a station that answers on its standard streams."""

import os
from contextlib import suppress

from runners.launch.channel import Channel, ChannelError, serve
from runners.launch.station import Station, stop_on_signal

if __name__ == "__main__":
    channel, station = Channel(0, os.dup(1)), Station()
    os.dup2(2, 1)
    stop_on_signal(station)
    with suppress(ChannelError):
        channel.send(os.environ.get("SSH_CONNECTION", "").split()[::2])
        serve(channel, station)
