"""Check a whole manifest, as `catalog verify` does."""

import numpy as np

from loaders.manifest.checksums import DamagedManifestError
from loaders.manifest.file import Manifest
from loaders.manifest.fingerprint import Fingerprint
from loaders.manifest.header import MEMBER, RANK, SIZE, STRATUM


def audit(manifest: Manifest) -> None:
    """Every checksum or, in version 1, which has none, the fingerprint and the strata."""
    batches = manifest.batches()
    if manifest.stored.version > 1:
        return
    fingerprint, start = Fingerprint(manifest.shards, manifest.header.refs), 0
    for batch in batches:
        fingerprint.add(batch)
        positions = np.arange(start, start := start + batch.num_rows)
        if STRATUM in manifest.schema.names:
            first, rank, size = (manifest.numbers(positions, n) for n in (STRATUM, RANK, SIZE))
            last = manifest.numbers(first + size - 1, MEMBER)
            if (
                (manifest.numbers(first + rank, MEMBER) != positions).any()
                or (manifest.numbers(last, RANK) != size - 1).any()
                or (manifest.numbers(last, SIZE) != size).any()
            ):
                raise DamagedManifestError.of(manifest.path, "its shuffle index contradicts itself")
    if fingerprint.hexdigest() != manifest.header.fingerprint:
        raise DamagedManifestError.of(manifest.path, "its rows do not match its fingerprint")
