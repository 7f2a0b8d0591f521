"""From what each pool says of a manifest to one answer: the platforms to build for, or why it cannot run."""

from collections.abc import Mapping

from astraray.errors import AstraRayError, InvalidInput, Unavailable
from astraray.manifest import Manifest, suggest
from astraray_proto.api_pb2 import CheckManifestReply
from astraray_proto.internal_pb2 import FitReply


def pools_for(manifest: Manifest, pools: list[str]) -> list[str]:
    """A pool that is named but has no server yet is no error, so long as another has."""
    named = manifest.placement.pools
    if named and not set(named) & set(pools):
        hint = suggest(named[0], pools) or f"; the pools are {', '.join(pools)}"
        raise InvalidInput(f"placement.pools: there is no pool {named[0]!r}{hint}")
    return [pool for pool in pools if not named or pool in named]


def settle_fit(
    manifest: Manifest, preferred: str, allowed: list[str], replies: Mapping[str, FitReply | AstraRayError]
) -> CheckManifestReply:
    """One shape must fit in one pool. The others may be waiting for nodes that have yet to come."""
    answers = {pool: reply for pool, reply in replies.items() if isinstance(reply, FitReply)}
    platforms = {}
    for shape in manifest.variants():
        offered = [it.platforms[shape] for pool, it in answers.items() if pool in allowed and shape in it.platforms]
        if offered:
            platforms[shape] = preferred if preferred in offered else offered[0]
    if not platforms:
        if silent := [pool for pool in allowed if pool not in answers]:
            raise Unavailable(f"it fits in no pool that answers, and {', '.join(silent)} does not")
        problems = [
            f"{f'in pool {pool}, ' * (len(replies) > 1)}{f'as {shape}, ' * bool(shape)}{problem}"
            for pool in allowed
            for shape, problem in sorted(answers[pool].problems.items())
        ]
        raise InvalidInput("; ".join(problems[:5]))
    settled = CheckManifestReply(
        platforms=dict.fromkeys(manifest.variants(), next(iter(platforms.values()))) | platforms
    )
    for reply in answers.values():
        for platform in (set(settled.platforms.values()) - {preferred}) & reply.builders.keys():
            settled.builders[platform].CopyFrom(reply.builders[platform])
    return settled
