//! Slices whose element type is known only at run time.

use std::ops::Range;

use unspool_ir::{Class, Storage, Stored};

/// A stretch that is read.
#[derive(Clone, Copy)]
pub(super) enum Slice<'a> {
    Single(&'a [f32]),
    Double(&'a [f64]),
    Integer(&'a [i64]),
    Boolean(&'a [bool]),
}

/// A stretch that is written.
pub(super) enum Part<'a> {
    Single(&'a mut [f32]),
    Double(&'a mut [f64]),
    Integer(&'a mut [i64]),
    Boolean(&'a mut [bool]),
}

/// Takes a slice of its own type out of those. Any other is a fault of the lowering.
pub(super) trait Typed: Stored {
    fn slice(slice: Slice<'_>) -> &[Self];
    fn part(part: Part<'_>) -> &mut [Self];
}

macro_rules! for_each_class {
    ($($class:ident: $element:ty),*) => {
        $(impl Typed for $element {
            #[inline(always)]
            fn slice(slice: Slice<'_>) -> &[Self] {
                let Slice::$class(own) = slice else { unreachable!("an operand has its line's type") };
                own
            }

            #[inline(always)]
            fn part(part: Part<'_>) -> &mut [Self] {
                let Part::$class(own) = part else { unreachable!("a result has its line's type") };
                own
            }
        })*

        impl<'a> Slice<'a> {
            #[inline]
            pub fn new(memory: &'a Storage, class: Class, range: Range<usize>) -> Self {
                match class {
                    $(Class::$class => Self::$class(&<$element>::elements(memory)[range]),)*
                }
            }
        }

        impl<'a> Part<'a> {
            #[inline]
            pub fn new(memory: &'a mut Storage, range: Range<usize>) -> Self {
                match memory.class() {
                    $(Class::$class => Self::$class(&mut <$element>::elements_mut(memory)[range]),)*
                }
            }

            /// Takes off its first `len` elements.
            pub fn front(&mut self, len: usize) -> Self {
                match self {
                    $(Self::$class(all) => Self::$class(all.split_off_mut(..len).expect("it is that long")),)*
                }
            }

            pub fn copy_from(self, source: Slice) {
                match self {
                    $(Self::$class(target) => target.copy_from_slice(<$element>::slice(source)),)*
                }
            }
        }
    };
}

for_each_class!(Single: f32, Double: f64, Integer: i64, Boolean: bool);
