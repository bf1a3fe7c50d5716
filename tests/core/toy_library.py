"""Stands where a library would, one call away from an adapter."""

import errno
import os

import torch


def look_up(name):
    return {}[name]


@torch.no_grad()
def clamp(values, limit):
    return values.clamp(-limit, limit)


def lacks_a_kernel():
    raise NotImplementedError("no kernel for sparse input")


def fills_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def calls_itself_wrongly():
    return clamp(1, 2, policy=3)


def first_of(values):
    return next(iter(values))
