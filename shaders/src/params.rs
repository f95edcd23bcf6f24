//! Each kernel's parameters. One declaration gives both the Rust struct and the fields of the WGSL
//! one. Kernels that share WGSL share a part, whose fields WGSL sees as the kernel's own.
//!
//! Positions and strides count elements, and a negative stride wraps.

/// The words at the start of a kernel's uniform block.
pub trait Params: Copy {
    /// Their names in WGSL.
    fn fields() -> Vec<&'static str>;

    /// Appends the words.
    fn write(&self, words: &mut Vec<u32>);
}

macro_rules! params {
    ($($(#[$doc:meta])* $name:ident $([$($part:ident: $Part:ident),*])? {
        $($(#[$field_doc:meta])* $field:ident,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $($(pub $part: $Part,)*)?
            $($(#[$field_doc])* pub $field: usize,)*
        }

        impl Params for $name {
            fn fields() -> Vec<&'static str> {
                [$($($Part::fields(),)*)? vec![$(stringify!($field)),*]].concat()
            }

            fn write(&self, words: &mut Vec<u32>) {
                $($(self.$part.write(words);)*)?
                $(words.push(self.$field as u32);)*
            }
        }
    )*};
}

// The kernels.
params! {
    /// Of `elementwise.wgsl`.
    ElementwiseParams {
        /// Threads.
        count,
        /// Elements for each thread.
        turns,
        /// What to report in the error word.
        fault,
    }

    /// Of `indexed.wgsl`.
    IndexedParams {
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
        /// Indices for each thread.
        turns,
        index_stride,
        other_stride,
    }

    /// Of `lanes.wgsl`.
    LanesParams [ranking: Ranking] {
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
        /// Which picks this dispatch makes.
        first_turn,
        end_turn,
    }

    /// Of `merge.wgsl`.
    MergeParams [ranking: Ranking] {
        /// Lanes.
        count,
        length,
        stride,
        result_stride,
        /// How many of the best elements are asked for.
        wanted,
        /// The length of the runs that are merged in pairs.
        run,
        /// Which of each lane's threads this dispatch has.
        first_slot,
        slots,
    }

    /// Of a product that ends in `product/expression.wgsl`.
    ProductParams [share: Share, left: LeftRows, sums: Sums] {
        /// What to report in the error word.
        fault,
        columns,
        /// Where in the tables the offsets of a window's elements are.
        offsets,
        /// Whether to add the stored sums.
        continues,
        /// Whether to end the product, instead of storing the sums.
        finishes,
    }

    /// Of a product that ends in `product/step.wgsl`.
    StepParams [share: Share, left: LeftRows, sums: Sums, layer: Layer] {
        step,
        /// Where in the state the hidden state before this step is, and where the next one goes.
        previous,
        next,
        /// Where in the state the first of two stages leaves its result.
        handed_on,
    }

    /// Of a product that ends in `product/stack.wgsl`. Each layer's live rows follow, in a row of words.
    WaveParams [share: Share, left: LeftRows, sums: Sums, layer: Layer] {
        /// The step of the lowest layer.
        wave,
        layers,
        /// Where in the state the hidden states before this wave are, and where the next ones go.
        previous,
        next,
    }

    /// Of `persistent.wgsl`.
    PersistentParams [panels: Panels, sums: Sums, layer: Layer] {
        first_step,
        end_step,
        /// Where in the state the hidden state before `first_step` is.
        previous,
        /// Where in the tables the sequences' rows are.
        row_table,
        /// Where in the tables each step's first row of sums is, from `first_step` on.
        first_sums,
        /// As in the kernel's [`Residence`](crate::Residence).
        reloaded,
    }

    /// Of `scan/channels.wgsl`.
    ChannelsParams [scan: ScanParams] {
        /// The sequences that have not ended.
        live,
        /// For each of them, and the steps of each.
        chunks,
        chunk_steps,
    }

    /// Of `scan/team.wgsl`, and a part of every compiled recurrence's.
    ScanParams {
        first_step,
        end_step,
        /// Where in the state each of the three sets of records is, and the working memory.
        previous,
        next,
        last,
        scratch,
        /// Where in the tables the sequences are described, and how many have any step.
        ranks,
        sequences,
    }

    /// Of a product that ends in `product/scan.wgsl`.
    ScanStepParams [share: Share, left: LeftRows, sums: Sums, scan: ScanParams] {}

    /// Of `persistent.wgsl`, when it runs a compiled recurrence.
    PersistentScanParams [panels: Panels, sums: Sums, scan: ScanParams] {
        /// As in the kernel's [`Residence`](crate::Residence).
        reloaded,
    }
}

// Their parts.
params! {
    /// The order of `ranking.wgsl`. Each field is 0 or 1.
    Ranking {
        largest,
        /// Whether the later of two equal elements comes first.
        last,
        nan_first,
    }

    /// Where packed weights are in their binding, in groups. See `weights.wgsl`.
    Panels {
        weights,
        matrix_stride,
        panel_stride,
        /// Rows of bytes that earlier passes have read. Other formats start after theirs.
        skipped_rows,
    }

    /// The share of a product that one dispatch computes.
    Share [panels: Panels] {
        depth,
        first_row,
        first_matrix,
        first_group,
        groups,
    }

    /// The left operand of a product, whose rows are found through a table.
    LeftRows {
        rows,
        /// Where it starts, and the distances between its matrices and along a row.
        left,
        left_stride,
        depth_stride,
        /// Where in the tables each row's position and number are, and how far apart for matrices.
        row_table,
        row_table_stride,
    }

    /// The buffer of sums that a later dispatch finishes.
    Sums {
        /// The row that belongs to this dispatch's row 0.
        sums_first,
        sums_rows,
        sums_groups,
    }

    /// What all steps of a recurrent layer share.
    Layer {
        batch,
        /// Of the hidden state.
        width,
        /// The directions from this one on run backwards.
        first_reversed,
        /// Where in the tables the lengths are.
        lengths,
        /// Where in the tables the start of each sequence in the output is.
        output_starts,
        /// Of the output.
        time_stride,
        /// Where in the state the final hidden state is, and the cell state.
        last,
        cell_state,
    }
}
