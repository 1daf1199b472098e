//! Decodes a picture file, and sizes it for the vision tower.

use std::fmt;
use std::io::Cursor;
use std::thread;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, RgbImage};

use crate::error::{Error, Result, ensure, invalid};
use crate::vision::Vision;

/// The longer side may be this many times the shorter.
const MAX_ASPECT: u64 = 200;

/// An upright, opaque picture whose sides are whole cells.
#[derive(Clone, PartialEq, Eq)]
pub struct Pixels {
    width: usize,
    height: usize,
    bytes: Vec<u8>,
}

impl fmt::Debug for Pixels {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Pixels({} x {})", self.width, self.height)
    }
}

impl Pixels {
    /// Smaller pictures are enlarged to this many pixels.
    pub const LEAST: usize = 1 << 16;
    /// What pictures are shrunk to by default, which 1920 x 1080 is within.
    pub const USUAL: usize = 1 << 21;
    /// The most pixels that the tower was made for.
    pub const MOST: usize = 1 << 24;
    /// Files of more pixels are refused before they are decoded.
    pub const MOST_IN_FILE: usize = 1 << 26;

    /// Decodes a PNG, JPEG, WebP or GIF file, and resizes it to about `max_pixels` or fewer.
    ///
    /// The picture is turned as its EXIF data says, and what is transparent is shown on white. Of an animation, the
    /// first frame is taken.
    pub fn decode(file: &[u8], max_pixels: usize) -> Result<Self> {
        let mut decoder = open(file)?;
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut picture = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
        picture.apply_orientation(orientation);
        let from = [picture.width(), picture.height()].map(|side| side as usize);
        let [width, height] = fit(from, max_pixels);
        let narrowed = resample(on_white(picture).into_raw(), from[0], width, 3);
        Ok(Self { width, height, bytes: resample(narrowed, from[1], height, 3 * width) })
    }

    /// How many tokens [`Self::decode`] would make of a file, from its header alone.
    pub fn count_tokens(file: &[u8], max_pixels: usize) -> Result<usize> {
        let sides = fit(<[u32; 2]>::from(open(file)?.dimensions()).map(|side| side as usize), max_pixels);
        Ok(sides.iter().map(|side| side / Vision::CELL_SIDE).product())
    }

    /// Cells down.
    pub fn rows(&self) -> usize {
        self.height / Vision::CELL_SIDE
    }

    /// Cells across.
    pub fn columns(&self) -> usize {
        self.width / Vision::CELL_SIDE
    }

    /// The tokens that stand for it in a prompt.
    pub fn cells(&self) -> usize {
        self.rows() * self.columns()
    }

    /// Red, green and blue of each pixel, in reading order.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

fn unreadable(cause: ImageError) -> Error {
    invalid!("a picture cannot be read ({cause}); give a whole PNG, JPEG, WebP or GIF file")
}

/// Reads a file's header and checks its size.
fn open(file: &[u8]) -> Result<impl ImageDecoder> {
    let format = image::guess_format(file).map_err(unreadable)?;
    let decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(unreadable)?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(u64::from);
    let most = Pixels::MOST_IN_FILE as u64;
    ensure!((1..=most).contains(&(width * height)), "a picture has {width} x {height} pixels; give one of 1 to {most}");
    ensure!(
        width.max(height) <= MAX_ASPECT * width.min(height),
        "a picture has {width} x {height} pixels; crop it so that no side is over {MAX_ASPECT} times the other"
    );
    Ok(decoder)
}

fn on_white(picture: DynamicImage) -> RgbImage {
    if !picture.color().has_alpha() {
        return picture.into_rgb8();
    }
    let mut picture = picture.into_rgba8();
    for [red, green, blue, alpha] in picture.as_chunks_mut().0 {
        for colour in [red, green, blue] {
            *colour = 255 - ((u16::from(255 - *colour) * u16::from(*alpha) + 127) / 255) as u8;
        }
    }
    DynamicImage::from(picture).into_rgb8()
}

/// The nearest sides of whole cells whose area is within the limits, as the model's own processor chooses them.
fn fit(sides: [usize; 2], max_pixels: usize) -> [usize; 2] {
    let (cell, area) = (Vision::CELL_SIDE as f64, (sides[0] * sides[1]) as f64);
    let scaled = |pixels: usize, round: fn(f64) -> f64| {
        sides.map(|side| (cell * round(side as f64 / (area / pixels as f64).sqrt() / cell).max(1.0)) as usize)
    };
    let nearest = scaled(area as usize, f64::round_ties_even);
    match nearest[0] * nearest[1] {
        pixels if pixels > max_pixels => scaled(max_pixels, f64::floor),
        pixels if pixels < Pixels::LEAST => scaled(Pixels::LEAST, f64::ceil),
        _ => nearest,
    }
}

/// Antialiased bicubic resizing along one axis, which has `from` items of `inner` bytes and gets `to`.
///
/// The model was trained on pictures that were clipped to bytes between the two axes. The `image` crate's resizing
/// does not clip there, and is 15 levels off at sharp edges.
fn resample(bytes: Vec<u8>, from: usize, to: usize, inner: usize) -> Vec<u8> {
    if from == to {
        return bytes;
    }
    let cubic =
        |x: f64| if x < 1.0 { (1.5 * x - 2.5) * x * x + 1.0 } else { -0.5 * (x - 1.0) * (x - 2.0).min(0.0).powi(2) };
    let (ratio, spread) = (from as f64 / to as f64, (from as f64 / to as f64).max(1.0));
    let taps = |item: usize| {
        let centre = (item as f64 + 0.5) * ratio;
        let sources = (centre - 2.0 * spread) as usize..from.min((centre + 2.0 * spread).ceil() as usize);
        let weights = sources.clone().map(|source| cubic((source as f64 + 0.5 - centre).abs() / spread));
        let total: f64 = weights.clone().sum();
        (sources.start, weights.map(|weight| (weight / total) as f32).collect::<Vec<_>>())
    };
    let taps: Vec<_> = (0..to).map(taps).collect();
    let mut resized = vec![0; bytes.len() / from * to];
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let share = (resized.len() / inner).div_ceil(threads).max(1 + (1 << 16) / inner);
    // These threads are this call's own. In a shared pool, the work could queue behind jobs that wait for the caller.
    thread::scope(|scope| {
        for (part, items) in resized.chunks_mut(share * inner).enumerate() {
            let (bytes, taps) = (&bytes, &taps);
            scope.spawn(move || {
                for (item, index) in items.chunks_mut(inner).zip(part * share..) {
                    let (first, weights) = &taps[index % to];
                    blend(&bytes[(index / to * from + first) * inner..], weights, item);
                }
            });
        }
    });
    resized
}

/// Writes the weighted sum of the first items of `sources`, rounded and clipped.
fn blend(sources: &[u8], weights: &[f32], item: &mut [u8]) {
    let length = item.len();
    for (at, byte) in item.iter_mut().enumerate() {
        let mut sum = 0.5;
        for (tap, weight) in weights.iter().enumerate() {
            sum += weight * f32::from(sources[tap * length + at]);
        }
        *byte = sum as u8;
    }
}

#[cfg(test)]
mod tests {
    use image::codecs::jpeg::JpegEncoder;
    use image::{ImageBuffer, ImageEncoder, ImageFormat, Luma, Rgb, Rgba};

    use super::*;

    fn encode(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
        let mut file = Cursor::new(Vec::new());
        picture.into().write_to(&mut file, format).unwrap();
        file.into_inner()
    }

    #[track_caller]
    fn assert_starts_with(file: &[u8], colour: [u8; 3]) -> Pixels {
        let pixels = Pixels::decode(file, Pixels::USUAL).unwrap();
        let first = &pixels.bytes()[..3];
        assert!(first.iter().zip(colour).all(|(actual, wanted)| actual.abs_diff(wanted) <= 3), "{first:?}");
        assert_eq!(Pixels::count_tokens(file, Pixels::USUAL).unwrap(), pixels.cells());
        pixels
    }

    #[test]
    fn every_format_and_depth_keeps_its_colour() {
        for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif] {
            assert_starts_with(&encode(RgbImage::from_pixel(9, 5, Rgb([200, 100, 30])), format), [200, 100, 30]);
        }
        assert_starts_with(&encode(ImageBuffer::from_pixel(1, 1, Luma([0x4040_u16])), ImageFormat::Png), [0x40; 3]);
        for (alpha, shown) in [(0_u8, [255; 3]), (128, [127, 177, 255]), (255, [0, 100, 255])] {
            assert_starts_with(
                &encode(ImageBuffer::from_pixel(4, 4, Rgba([0, 100, 255, alpha])), ImageFormat::Png),
                shown,
            );
        }
    }

    #[test]
    fn exif_turns_a_picture_upright() {
        // One tag, the orientation, which asks for a quarter turn clockwise. That brings the white bottom to the left.
        let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
        let picture = RgbImage::from_fn(512, 128, |_, y| Rgb([if y < 64 { 0 } else { 255 }; 3]));
        let mut file = Vec::new();
        let mut encoder = JpegEncoder::new(&mut file);
        encoder.set_exif_metadata(exif.to_vec()).unwrap();
        encoder.encode_image(&picture).unwrap();
        let pixels = assert_starts_with(&file, [255; 3]);
        assert_eq!((pixels.rows(), pixels.columns()), (16, 4));
    }

    #[test]
    fn sides_are_whole_cells_within_the_limits() {
        assert_eq!(fit([1920, 1080], Pixels::USUAL), [1920, 1088]);
        assert_eq!(fit([4000, 3000], Pixels::USUAL), [1664, 1248]);
        assert_eq!(fit([4000, 3000], Pixels::MOST), [4000, 3008]);
        assert_eq!(fit([100, 50], Pixels::USUAL), [384, 192]);
    }

    #[test]
    fn bad_files_are_refused_with_their_cause() {
        let refusal = |file: &[u8]| Pixels::decode(file, Pixels::USUAL).unwrap_err().to_string();
        let whole = encode(RgbImage::from_fn(64, 64, |x, y| Rgb([(x * y) as u8; 3])), ImageFormat::Png);
        for file in [&b""[..], b"<html>", &whole[..whole.len() / 2]] {
            assert!(refusal(file).contains("cannot be read"));
        }
        assert!(refusal(&encode(RgbImage::new(1000, 2), ImageFormat::Png)).contains("crop"));
        // A GIF's header gives its sides.
        let mut huge = encode(RgbImage::new(1, 1), ImageFormat::Gif);
        huge[6..10].fill(0xFF);
        assert!(refusal(&huge).contains("65535 x 65535"));
    }
}
