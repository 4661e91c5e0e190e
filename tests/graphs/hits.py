"""Small events and graph files, in the layouts that `oxteam tracks` reads."""

import gzip

import numpy as np

RADII = {2: 32, 4: 72, 6: 116, 8: 172}  # the pixel barrel, which is volume 8
BIG_ID = 4505867370102784  # ids this large are lost in a float's last digits


def make_hits(particles=40, noise=10, seed=0):
    """Rows of (hit_id, x, y, z, volume_id, layer_id, particle_id), and each particle's momentum across the beam."""
    random, rows, momenta = np.random.default_rng(seed), [], {}
    for number in range(particles + noise):
        phi, slope, z0, rise = random.uniform((-np.pi, -8e-4, -120, -1.5), (np.pi, 8e-4, 120, 1.5))
        phi = np.pi - 0.01 if number < 4 else phi  # some cross the seam at pi
        particle = 2**10 * BIG_ID + number if number < particles else 0
        momenta[particle] = 3e-4 / abs(slope)
        for layer, r in RADII.items():
            angle = phi + slope * r
            rows.append((3 * len(rows) + 5, r * np.cos(angle), r * np.sin(angle), z0 + rise * r, 8, layer, particle))
    momenta.pop(0, None)
    return rows, momenta


def write_event(folder, name="event1", truth=True, zipped=False, **options):
    rows, momenta = make_hits(**options)
    tables = {"hits": ["hit_id,x,y,z,volume_id,layer_id", *(",".join(map(str, row[:6])) for row in rows)]}
    if truth:
        tables["truth"] = ["hit_id,particle_id", *(f"{row[0]},{row[6]}" for row in reversed(rows))]
        tables["particles"] = ["particle_id,px,py,pz", *(f"{key},0,{value},0" for key, value in momenta.items())]
    ending = ".csv.gz" if zipped else ".csv"
    for part, lines in tables.items():
        content = "\n".join(lines).encode()
        (folder / f"{name}-{part}{ending}").write_bytes(gzip.compress(content) if zipped else content)
    return folder / f"{name}-hits{ending}"


def write_graph(path, x, edge_index, truth, **changes):
    """As HEP.TrkX does: the nonzero entries of two dense incidence matrices."""
    arrays = {"X": np.asarray(x, np.float32), "y": None if truth is None else np.asarray(truth, np.float32)}
    for side, ends in zip(("Ro", "Ri"), np.asarray(edge_index, int), strict=True):
        incidence = np.zeros((len(x), len(ends)))
        incidence[ends, np.arange(len(ends))] = 1
        arrays[f"{side}_rows"], arrays[f"{side}_cols"] = incidence.nonzero()
    np.savez(path, **{name: array for name, array in (arrays | changes).items() if array is not None})
    return path
