//! Classifies the images of a .npy file of float32, with the digits model as a C library.
//!
//!     kiln export examples/digits/digits.onnx -o build/digits --name digits
//!     rustc examples/export/classify.rs -L build/digits -l dylib=digits
//!     LD_LIBRARY_PATH=build/digits ./classify examples/digits/images.npy

use std::ffi::{c_char, c_void, CStr};

const SIDE: usize = 8;
const CLASSES: usize = 10;
const NPY_HEADER_BYTES: usize = 128;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    bytes: i64,
    rank: i64,
    shape: [i64; 4], // DIGITS_MAX_RANK
}

extern "C" {
    fn digits_create(model: *mut *mut c_void, threads: i64) -> i64;
    fn digits_run(model: *mut c_void, inputs: *const Tensor, outputs: *mut Tensor) -> i64;
    fn digits_destroy(model: *mut c_void);
    fn digits_status_text(status: i64) -> *const c_char;
}

fn tensor(values: &mut [f32], shape: [usize; 4]) -> Tensor {
    let bytes = std::mem::size_of_val(values) as i64;
    Tensor { data: values.as_mut_ptr().cast(), bytes, rank: 4, shape: shape.map(|n| n as i64) }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = std::fs::read(std::env::args().nth(1).ok_or("usage: classify IMAGES.npy")?)?;
    let floats = file.get(NPY_HEADER_BYTES..).ok_or("the file is too short")?.chunks_exact(4);
    let mut images: Vec<f32> = floats.map(|x| f32::from_le_bytes([x[0], x[1], x[2], x[3]])).collect();
    let count = images.len() / (SIDE * SIDE);
    let mut scores = vec![0.0; count * CLASSES];

    let input = tensor(&mut images, [count, 1, SIDE, SIDE]);
    let mut output = tensor(&mut scores, [0; 4]); // the run sets its rank and shape
    let mut model = std::ptr::null_mut();
    // SAFETY: both vectors outlive the run, and each tensor says how long its vector is.
    unsafe {
        let mut status = digits_create(&mut model, 0);
        if status == 0 {
            status = digits_run(model, &input, &mut output);
        }
        digits_destroy(model);
        if status != 0 {
            return Err(CStr::from_ptr(digits_status_text(status)).to_string_lossy().into());
        }
    }

    for row in scores.chunks(CLASSES) {
        let best = (0..CLASSES).max_by(|&a, &b| row[a].total_cmp(&row[b]));
        println!("{}", best.unwrap_or(0));
    }
    Ok(())
}
