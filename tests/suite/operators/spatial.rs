//! Resizing, sampling at a grid, and moving between depth and space.

use super::Case;
use crate::support::{floats, ints};

const IMAGE: &str = "x:float32[1,2,4,n]";

#[test]
fn resizing_matches_onnx_runtime_in_every_mode() {
    let constants = [
        ("up", floats(&[1.0, 1.0, 2.0, 1.7])),
        ("down", floats(&[1.0, 1.0, 0.5, 0.7])),
        ("sizes", ints(&[1, 2, 3, 9])),
        ("region", floats(&[0.0, 0.0, 0.1, -0.2, 1.0, 1.0, 0.8, 1.1])),
    ];
    let groups = [
        "y0 = Resize(x,,up)
         y1 = Resize(x,,down) nearest_mode=floor coordinate_transformation_mode=asymmetric
         y2 = Resize(x,,,sizes) nearest_mode=ceil coordinate_transformation_mode=align_corners",
        "y0 = Resize(x,,up) mode=linear
         y1 = Resize(x,,,sizes) mode=linear coordinate_transformation_mode=align_corners
         y2 = Resize(x,,down) mode=linear coordinate_transformation_mode=half_pixel_symmetric
         y3 = Resize(x,region,,sizes) mode=linear coordinate_transformation_mode=tf_crop_and_resize extrapolation_value=7.0",
        "y0 = Resize(x,,,sizes) mode=cubic coordinate_transformation_mode=pytorch_half_pixel
         y1 = Resize(x,,up) mode=cubic exclude_outside=1 cubic_coeff_a=-0.5",
        "y0 = Resize(x,,down) mode=linear antialias=1
         y1 = Resize(x,,,sizes) mode=cubic antialias=1",
    ];
    for nodes in groups {
        Case::new(19, IMAGE, nodes, &constants)
            .lengths(&[7, 20, 4])
            .check();
    }
}

#[test]
fn older_opsets_resize_from_the_corner() {
    let constants = [
        ("up", floats(&[1.0, 1.0, 2.0, 3.0])),
        ("down", floats(&[1.0, 1.0, 0.5, 0.75])),
    ];
    Case::new(7, IMAGE, "y = Upsample(x) scales=[1.0,1.0,1.5,2.0]", &[]).check();
    Case::new(9, IMAGE, "y = Upsample(x,up) mode=linear", &constants).check();
    Case::new(
        10,
        IMAGE,
        "y0 = Resize(x,down)\ny1 = Resize(x,up) mode=linear",
        &constants,
    )
    .check();
}

#[test]
fn grids_sample_inside_and_beyond_the_image() {
    let constants = [("size", ints(&[1, 2, 3, 5]))];
    for mode in ["linear", "nearest", "cubic"] {
        let nodes = format!(
            "grid = AffineGrid(theta,size)
             corners = AffineGrid(theta,size) align_corners=1
             y0 = GridSample(x,grid) mode={mode}
             y1 = GridSample(x,corners) mode={mode} padding_mode=border align_corners=1
             y2 = GridSample(x,grid) mode={mode} padding_mode=reflection
             y3 = GridSample(x,corners) mode={mode} padding_mode=reflection align_corners=1"
        );
        Case::new(
            20,
            &format!("{IMAGE} theta:float32[1,2,3]"),
            &nodes,
            &constants,
        )
        .check();
    }
    Case::new(
        20,
        "x:float32[1,2,3,4,2] grid:float32[1,n,2,2,3]",
        "y = GridSample(x,grid)",
        &[],
    )
    .check();
}

#[test]
fn blocks_move_between_depth_and_space() {
    let nodes = "
        y0 = DepthToSpace(x) blocksize=2
        y1 = DepthToSpace(x) blocksize=2 mode=CRD
        y2 = SpaceToDepth(y1) blocksize=2";
    Case::new(17, "x:float32[1,8,3,n]", nodes, &[]).check();
}
