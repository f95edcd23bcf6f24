//! Each kernel's parameters. One declaration gives both the Rust struct and the fields of the WGSL one.

/// The words at the start of a kernel's uniform block.
pub trait Params: Copy {
    /// Their names in WGSL.
    const FIELDS: &[&str];

    /// Appends the words.
    fn write(&self, words: &mut Vec<u32>);
}

macro_rules! params {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: usize,)*
        }

        impl Params for $name {
            const FIELDS: &[&str] = &[$(stringify!($field)),*];

            fn write(&self, words: &mut Vec<u32>) {
                words.extend([$(self.$field as u32),*]);
            }
        }
    )*};
}

params! {
    /// Of `elementwise.wgsl` and `indexed.wgsl`. Here and below, a negative stride wraps.
    MapParams {
        /// Threads.
        count,
        /// What to report in the error word.
        fault,
        /// Of the indexed axis.
        size,
        /// The indices that this dispatch's part of the table holds.
        window_start,
        window_size,
        table_stride,
        /// Elements or indices for each thread.
        turns,
        index_stride,
        other_stride,
    }

    /// Of `lanes.wgsl`.
    LanesParams {
        /// Lanes.
        count,
        length,
        /// Threads for each lane, a power of two.
        team,
        stride,
        /// Where in the tables a window's offsets are.
        offsets,
        factor_stride,
        result_stride,
        /// The bits of a reduction's identity, or of a normalisation's epsilon.
        start_low,
        start_high,
        divisor,
        /// The order in which elements are picked, and which picks this dispatch makes.
        largest,
        last,
        nan_first,
        first_turn,
        end_turn,
    }

    /// Of `product.wgsl` and `persistent.wgsl`.
    ProductParams {
        fault,
        rows,
        depth,
        columns,
        /// This dispatch's part of the weights.
        first_row,
        first_matrix,
        first_group,
        groups,
        weights,
        matrix_stride,
        panel_stride,
        /// Where the left operand starts, and the distances between its matrices and along its rows.
        left,
        left_stride,
        depth_stride,
        /// Where in the tables the rows are, and the offsets of a window's elements or of each step's sums.
        row_table,
        row_table_stride,
        offsets,
        /// Whether to add the stored sums, and whether to end the product instead of storing them.
        continues,
        finishes,
        sums_first,
        sums_rows,
        sums_groups,
        /// The rest describe a recurrent layer.
        step,
        end_step,
        batch,
        width,
        first_reversed,
        /// Where in the tables the lengths are.
        lengths,
        /// Of the output.
        time_stride,
        sequence_stride,
        /// Where the parts of the state start.
        previous,
        next,
        last,
        cell_state,
        handed_on,
    }
}
