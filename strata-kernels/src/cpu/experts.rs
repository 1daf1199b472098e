pub(crate) unsafe fn run(_: &crate::ops::Experts) {
    unimplemented!()
}
