"""An oracle for COLMAP models."""


def colmap_cost(model):
    """Of a pycolmap reconstruction, by its own projection."""
    total = 0.0
    for point in model.points3D.values():
        for entry in point.track.elements:
            image = model.images[entry.image_id]
            total += (
                (image.project_point(point.xyz) - image.points2D[entry.point2D_idx].xy) ** 2
            ).sum()
    return total / 2
