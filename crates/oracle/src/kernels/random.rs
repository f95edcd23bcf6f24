//! The counter-based generator: Salmon, Moraes, Dror and Shaw's Threefry, with two 32-bit words
//! and 20 rounds. It needs no multiplication, so a GPU gives the same bits.

use unspool_ir::DRAWN_BITS;

const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
const KEY_PARITY: u32 = 0x1bd1_1bda;

#[inline(always)]
fn threefry(key: [u32; 2], counter: [u32; 2]) -> [u32; 2] {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ KEY_PARITY];
    let mut low = counter[0].wrapping_add(keys[0]);
    let mut high = counter[1].wrapping_add(keys[1]);
    for group in 1..=5 {
        for rotation in ROTATIONS[(group - 1) % 2] {
            low = low.wrapping_add(high);
            high = high.rotate_left(rotation) ^ low;
        }
        low = low.wrapping_add(keys[group % 3]);
        high = high.wrapping_add(keys[(group + 1) % 3].wrapping_add(group as u32));
    }
    [low, high]
}

/// [`Binary::Draw`](unspool_ir::Binary::Draw).
#[inline(always)]
pub(super) fn draw(key: i64, counter: i64) -> i64 {
    let words = |number: i64| [number as u32, (number >> 32) as u32];
    (threefry(words(key), words(counter))[0] >> (32 - DRAWN_BITS)).into()
}

#[test]
fn it_gives_the_published_answers() {
    assert_eq!(threefry([0; 2], [0; 2]), [0x6b20_0159, 0x99ba_4efe]);
    assert_eq!(threefry([!0; 2], [!0; 2]), [0x1cb9_96fc, 0xbb00_2be7]);
    assert_eq!(
        threefry([0x1319_8a2e, 0x0370_7344], [0x243f_6a88, 0x85a3_08d3]),
        [0xc492_3a9c, 0x483d_f7a0]
    );
}
