"""What `torchrun` tells a process that it has launched."""

import os
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Self

from gradoracle.errors import BadInput


@dataclass(frozen=True, kw_only=True)
class Launch:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    address: str
    port: int
    attempt: str
    """Differs after torchrun restarts its workers, while its store keeps the old keys."""

    @classmethod
    def from_environment(cls) -> Self | None:
        """None unless torchrun started this process."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        try:
            return cls(
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
                local_rank=int(os.environ["LOCAL_RANK"]),
                local_world_size=int(os.environ["LOCAL_WORLD_SIZE"]),
                address=os.environ["MASTER_ADDR"],
                port=int(os.environ["MASTER_PORT"]),
                attempt=os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
            )
        except (KeyError, ValueError) as error:
            raise BadInput(
                f"TORCHELASTIC_RUN_ID is set, but torchrun's other variables are not: {error}"
            ) from error

    @property
    def on_one_machine(self) -> bool:
        """Then nothing of gradoracle's listens beyond loopback."""
        if self.local_world_size == self.world_size or self.address == "localhost":
            return True
        try:
            return ip_address(self.address).is_loopback
        except ValueError:
            return False

    def ranks_on_this_node(self, group_size: int) -> int:
        """A group is made of the first `group_size` launched ranks."""
        return min(self.local_world_size, group_size - (self.rank - self.local_rank))
