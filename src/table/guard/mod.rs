//! Guards as the kernel runs them.
//!
//! A frontend's *filter* maps prefixes of the source to verdicts, and the longest match decides.
//! Where named lists or long ones have a say, a prefix leads to a *guard chain* instead, which
//! looks the source up in interval sets. All Services with the same tests share one chain.

mod chain;
mod chains;
mod early;
mod exemptions;
mod filter;
mod filters;
mod kept;
mod limits;
mod lists;
mod rules;
mod screen;
mod sets;
mod source_chain;

pub use early::{EarlyHook, HOOK_CHAIN};
pub use filter::{CompiledGuard, Filter, OwnSets};
pub use filters::Filters;
#[cfg(test)]
pub use limits::Meter;
pub use limits::{LimiterChain, declarations as limit_declarations, limit_chain};
pub use rules::{AUDITED_LOG_GROUP, DENIED_LOG_GROUP, enforcement, judge_chain};
pub use sets::{OUTSIDERS_ONLY, declarations, tcp_backends};
pub use source_chain::SourceChain;
