//! Packs a step's rows into passes: flat lists of tokens in which rows that start alike share those tokens.

use luthier_data::Sequence;
use luthier_kernels::TokenTree;

use crate::model::Rotary;

/// What a pass costs beyond its tokens, in tokens: every weight is read once more.
const PASS_OVERHEAD: usize = 32;

#[derive(Debug, Default, PartialEq)]
pub struct Pass {
    pub tokens: Vec<u32>,
    pub tree: TokenTree,
    /// The tokens whose output predicts a trained token, rising.
    pub predictors: Vec<u32>,
    /// Predictor `i` has the targets `target_starts[i]..target_starts[i + 1]`.
    pub target_starts: Vec<u32>,
    pub targets: Vec<u32>,
    /// For each target, its row's place among those that were packed.
    pub target_rows: Vec<u32>,
    /// For each token, the place of the first row that has it.
    pub rows: Vec<u32>,
    pub rope_table: usize,
}

#[derive(Clone, Copy)]
pub struct Packing<'a> {
    pub rotary: &'a Rotary,
    /// The most tokens of a pass, which must hold any group.
    pub limit: usize,
    /// Whether rows that start alike share those tokens.
    pub share: bool,
    /// The rows come in groups of this many, each of which stays in one pass.
    pub together: usize,
}

#[derive(Clone, Copy)]
struct Row<'a> {
    place: u32,
    sequence: Sequence<'a>,
    /// What the model must read: the last trained token is only predicted, and nothing after it matters.
    inputs: &'a [u32],
    rope_table: usize,
    /// Inputs in common with the row sorted before.
    shared: usize,
}

/// The order of the groups changes only the places that the passes give for their rows.
pub fn pack(sequences: &[Sequence], Packing { rotary, limit, share, together }: Packing) -> Vec<Pass> {
    let mut rows = Vec::with_capacity(sequences.len());
    for group in sequences.chunks(together) {
        let rope_table = rotary.table_for(group.iter().map(|sequence| sequence.tokens.len()).max().unwrap_or(0));
        for &sequence in group {
            let last = sequence.trained.iter().rposition(|&trained| trained).expect("a row trains a token");
            let (place, inputs) = (rows.len() as u32, &sequence.tokens[..last]);
            rows.push(Row { place, sequence, inputs, rope_table, shared: 0 });
        }
    }
    // Rows in any order walk a tree depth first, and sorted ones the smallest.
    let mut groups: Vec<&[Row]> = rows.chunks(together).collect();
    groups.sort_by_key(|group| (group[0].rope_table, group[0].inputs));
    let mut rows = groups.concat();
    for index in (1..rows.len()).filter(|_| share) {
        rows[index].shared = common_prefix(rows[index - 1].inputs, rows[index].inputs);
    }
    let tables = rows.chunk_by(|a, b| a.rope_table == b.rope_table);
    tables.flat_map(|rows| split(rows, limit, together)).map(build).collect()
}

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The cuts that cost least. Among equals, the passes most alike in size, which touch the least memory.
fn split<'r, 'a>(rows: &'r [Row<'a>], limit: usize, together: usize) -> Vec<&'r [Row<'a>]> {
    // One pass costs least, and the search below is quadratic in the rows of a pass.
    if rows[0].shared + rows.iter().map(|row| row.inputs.len() - row.shared).sum::<usize>() <= limit {
        return vec![rows];
    }
    // best[start]: (cost, sum of squared sizes, end of the first pass) for rows[start..].
    let mut best = vec![(0, 0, 0); rows.len() + 1];
    for start in (0..rows.len()).step_by(together).rev() {
        let mut tokens = rows[start].shared;
        let choices = (start..rows.len()).map_while(|last| {
            tokens += rows[last].inputs.len() - rows[last].shared;
            let (cost, squares, _) = best[last + 1];
            (tokens <= limit).then_some((cost + tokens + PASS_OVERHEAD, squares + tokens * tokens, last + 1))
        });
        best[start] =
            choices.filter(|&(_, _, end)| end.is_multiple_of(together)).min().expect("a pass holds any group");
    }
    let starts = std::iter::successors(Some(0), |&start| Some(best[start].2).filter(|&end| end < rows.len()));
    starts.map(|start| &rows[start..best[start].2]).collect()
}

fn build(rows: &[Row]) -> Pass {
    let mut pass = Pass { rope_table: rows[0].rope_table, ..Pass::default() };
    let mut positions = Vec::new();
    let mut predictions: Vec<(u32, u32, u32)> = Vec::new();
    // Where each input of the current row lies in the pass.
    let mut path: Vec<u32> = Vec::new();
    for row in rows {
        path.truncate(row.shared);
        for (position, &token) in row.inputs.iter().enumerate().skip(path.len()) {
            path.push(pass.tokens.len() as u32);
            pass.tokens.push(token);
            pass.rows.push(row.place);
            positions.push(position as u32);
        }
        let Sequence { tokens, trained, .. } = row.sequence;
        let predicted = (1..=path.len()).filter(|&next| trained[next]);
        predictions.extend(predicted.map(|next| (path[next - 1], tokens[next], row.place)));
    }
    predictions.sort_unstable();
    for targets in predictions.chunk_by(|a, b| a.0 == b.0) {
        pass.predictors.push(targets[0].0);
        pass.target_starts.push(pass.targets.len() as u32);
        pass.targets.extend(targets.iter().map(|&(_, token, _)| token));
        pass.target_rows.extend(targets.iter().map(|&(_, _, place)| place));
    }
    pass.target_starts.push(pass.targets.len() as u32);
    pass.tree = TokenTree::from_positions(positions);
    pass
}

/// The work of these passes, in tokens.
pub fn cost(passes: &[Pass]) -> usize {
    passes.iter().map(|pass| pass.tokens.len() + PASS_OVERHEAD).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;
    use crate::self_test::tiny_model;

    fn pack_rows(rows: &[(Vec<u32>, Vec<bool>)], limit: usize, share: bool, together: usize) -> Vec<Pass> {
        let sequences: Vec<_> = rows.iter().map(|(tokens, trained)| Sequence { row: 0, tokens, trained }).collect();
        pack(&sequences, Packing { rotary: &tiny_model(64).rotary, limit, share, together })
    }

    /// Each target's row, and the target after the tokens that its predictor sees.
    fn contexts(pass: &Pass) -> Vec<(u32, Vec<u32>)> {
        let mut contexts = Vec::new();
        for (&predictor, targets) in pass.predictors.iter().zip(pass.target_starts.windows(2)) {
            let seen = (0..=predictor as usize).filter(|&key| predictor < pass.tree.reach[key]);
            assert!(seen.clone().enumerate().all(|(position, key)| pass.tree.positions[key] == position as u32));
            for target in targets[0] as usize..targets[1] as usize {
                let tokens = seen.clone().map(|key| pass.tokens[key]).chain([pass.targets[target]]);
                contexts.push((pass.target_rows[target], tokens.collect()));
            }
        }
        contexts
    }

    #[test]
    fn every_trained_token_is_predicted_once_from_its_own_row() {
        for seed in 0..300 {
            let random = Random::new(seed, "test");
            let mut counter = 0;
            let mut below = |bound: u64| {
                counter += 1;
                random.at(counter) % bound
            };
            let (share, together) = (below(4) > 0, 1 + below(2) as usize);
            let rows: Vec<(Vec<u32>, Vec<bool>)> = (0..together * (1 + below(12) as usize))
                .map(|_| {
                    let length = 2 + below(9);
                    let certain = 1 + below(length - 1);
                    (0..length).map(|at| (below(2) as u32, at == certain || (at > 0 && below(2) == 0))).unzip()
                })
                .collect();
            let limit = 10 * together + below(30) as usize;
            let passes = pack_rows(&rows, limit, share, together);
            assert!(passes.iter().all(|pass| pass.tokens.len() <= limit));
            let holder = |row: usize| passes.iter().position(|pass| pass.target_rows.contains(&(row as u32)));
            assert!((0..rows.len()).all(|row| holder(row) == holder(row - row % together)), "seed {seed}");
            let inputs = |(_, trained): &(_, Vec<bool>)| trained.iter().rposition(|&trained| trained).unwrap();
            let packed: usize = passes.iter().map(|pass| pass.tokens.len()).sum();
            assert!(share || packed == rows.iter().map(inputs).sum::<usize>(), "seed {seed}");

            let mut found: Vec<_> = passes.iter().flat_map(contexts).collect();
            let mut expected: Vec<_> = ((0..).zip(&rows))
                .flat_map(|(place, (tokens, trained))| {
                    (0..tokens.len()).filter(|&at| trained[at]).map(move |at| (place, tokens[..=at].to_vec()))
                })
                .collect();
            found.sort();
            expected.sort();
            assert_eq!(found, expected, "seed {seed}");
        }
    }

    #[test]
    fn passes_are_cut_between_system_prompts() {
        let row = |system: u32, question: u32| {
            let tokens: Vec<u32> = [system; 100].into_iter().chain([question; 10]).collect();
            (tokens, (0..110).map(|at| at == 109).collect())
        };
        let rows = [row(1, 5), row(2, 5), row(1, 6), row(2, 6), row(2, 7)];
        let sizes = |limit| pack_rows(&rows, limit, true, 1).iter().map(|pass| pass.tokens.len()).collect::<Vec<_>>();
        assert_eq!(sizes(1000), [245]);
        assert_eq!(sizes(240), [118, 127]);
    }
}
