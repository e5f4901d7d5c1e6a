"""Does each core use its fifos, buffers, kernels and run-time parameters properly?"""

from iron.dataflow.checks.hardware import INT32, MAX_KERNEL_ARGUMENTS, WORD
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Image,
    Loop,
    ObjectFifo,
    Release,
    Rtp,
    Statement,
    Worker,
)
from iron.dataflow.query import ends
from iron.errors import DesignError

_Signatures = dict[str, tuple[str, ...]]


def check_bodies(image: Image) -> None:
    signatures: _Signatures = {}
    for worker in image.workers:
        _Body(worker, image, signatures).check()


class _Body:
    def __init__(self, worker: Worker, image: Image, signatures: _Signatures) -> None:
        self._worker = worker
        self._signatures = signatures
        self._fifos = {fifo.name: fifo for fifo in image.fifos if worker.tile in ends(fifo)}
        self._buffers = {buffer.name: buffer for buffer in image.buffers if buffer.tile == worker.tile}
        self._used: set[str] = set()
        self._fed = False  # has the round certainly acquired an input by now?

    def check(self) -> None:
        self._check_command()
        self._walk(self._worker.body, set())
        for name in self._fifos.keys() - self._used:
            raise self._error(f"fifo {name} is never acquired, so its other end would hang; use or remove it")
        if not self._fed:
            raise self._error("a round may acquire no input, so the core would never stop; give it one")

    def _check_command(self) -> None:
        if (command := self._worker.command) is None:
            return
        match self._worker.body:
            case (Acquire(fifo), Call(_, arguments), *_) if arguments == (fifo, command):
                if fifo.producer == self._worker.tile or fifo.nbytes < command.nbytes:
                    raise self._error(f"commands need an input of at least {command.nbytes} bytes an object")
            case _:
                raise self._error("the round does not begin by keeping its command; use `commanded`")

    def _walk(self, body: tuple[Statement, ...], outer: set[str]) -> None:
        """A block may use the objects held around it, but must release just what it acquires."""
        held: set[str] = set()
        for statement in body:
            match statement:
                case Acquire(fifo):
                    self._own(fifo)
                    if fifo.name in held or fifo.name in outer:
                        raise self._error(f"fifo {fifo.name} is acquired while held; release it first")
                    held.add(fifo.name)
                    self._used.add(fifo.name)
                    self._fed |= fifo.producer != self._worker.tile
                case Release(fifo):
                    self._own(fifo)
                    if fifo.name not in held:
                        raise self._error(
                            f"fifo {fifo.name} is released but not held; acquire it first, in the same block"
                        )
                    held.remove(fifo.name)
                case Call():
                    self._call(statement, held | outer)
                case Loop():
                    self._loop(statement, held | outer)
        for name in sorted(held):
            raise self._error(
                f"an object of fifo {name} is never released, so the fifo would hang; "
                "release it in the block that acquires it"
            )

    def _loop(self, loop: Loop, held: set[str]) -> None:
        fed = self._fed
        if isinstance(loop.count, Rtp):
            self._read(loop.count)
        elif not 0 < loop.count < INT32.stop:
            raise self._error(f"a loop's count must be from 1 to {INT32[-1]:,}, not {loop.count:,}")
        self._walk(loop.body, held)
        if isinstance(loop.count, Rtp):  # it may not run at all
            self._fed = fed

    def _read(self, rtp: Rtp) -> None:
        self._own(rtp.buffer)
        if rtp.buffer != self._worker.command:
            raise self._error(
                f"a loop reads {_name(rtp)}, which is not in the core's command; use `commanded`"
            )
        words = rtp.buffer.nbytes // WORD
        if not 0 <= rtp.index < words:
            raise self._error(f"{_name(rtp)} is outside its buffer of {words} words; enlarge the buffer")

    def _call(self, call: Call, held: set[str]) -> None:
        name, types = call.kernel.name, []
        if len(call.arguments) > MAX_KERNEL_ARGUMENTS:
            raise self._error(
                f"kernel {name} takes {len(call.arguments)} arguments, but the limit is "
                f"{MAX_KERNEL_ARGUMENTS}; merge buffers, or make constants into defines"
            )
        for argument in call.arguments:
            if isinstance(argument, ObjectFifo | Buffer):
                self._own(argument)
                if isinstance(argument, ObjectFifo) and argument.name not in held:
                    raise self._error(
                        f"kernel {name} uses fifo {argument.name}, which is not held; acquire it first"
                    )
                kind = "bytes of command" if argument == self._worker.command else "bytes"
                types.append(f"{argument.nbytes} {kind}")
            elif isinstance(argument, int) and argument in INT32:
                types.append("int32")
            else:
                raise self._error(f"kernel {name} is given {argument!r}; pass a fifo, a buffer or an int32")
        declared = self._signatures.setdefault(name, tuple(types))
        if declared != tuple(types):
            raise self._error(
                f"kernel {name} is called on ({', '.join(types)}), but elsewhere on ({', '.join(declared)}); "
                "give each signature its own kernel"
            )

    def _own(self, part: ObjectFifo | Buffer) -> None:
        kind, own = ("fifo", self._fifos) if isinstance(part, ObjectFifo) else ("buffer", self._buffers)
        found = own.get(part.name)
        if found is not part and found != part:
            raise self._error(f"the image has no such {kind} as {part.name} on this tile; add it")

    def _error(self, message: str) -> DesignError:
        return DesignError(f"{self._worker.tile}: {message}")


def _name(rtp: Rtp) -> str:
    return f"RTP {rtp.buffer.name}[{rtp.index}]"
